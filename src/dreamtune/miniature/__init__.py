"""A miniature Stable Diffusion model, a flow-matching one, and the drawings that they were trained on."""
