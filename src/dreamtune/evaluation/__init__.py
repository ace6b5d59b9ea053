"""Which prompts a run is tried on, how its pictures are scored, and which checkpoint that recommends."""
