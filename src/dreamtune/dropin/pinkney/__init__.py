"""Justin Pinkney's stable-diffusion."""
