"""Which prompts a run is tried on, how its images are scored, and which checkpoint that recommends."""
