"""mindone, which ports diffusers to MindSpore."""
