"""diffusers' example scripts, and the tools that were forked from them."""
