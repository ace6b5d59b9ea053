"""Noise processes: how a family noises latents, what it predicts of them, and how it turns noise into latents."""
