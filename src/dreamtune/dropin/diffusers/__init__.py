"""diffusers' example scripts."""
