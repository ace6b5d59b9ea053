"""All that reads a run folder as an earlier release stored it. settings/migration.py does so for settings.toml."""
