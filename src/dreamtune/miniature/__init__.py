"""A miniature Stable Diffusion model, and the drawings that it was trained on."""
