"""Devices, precision and graph capture. Knows no diffusion."""
