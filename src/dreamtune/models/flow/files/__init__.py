"""Reads the separate files that ComfyUI's users hold: a transformer, its text encoders and a VAE, with no configs."""
