"""Two miniature models, in the formats of Stable Diffusion and FLUX.2 klein, and the drawings they were trained on."""
