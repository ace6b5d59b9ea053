"""The parts of make_miniature.py: the drawn data, the training loop, and a module for each model."""
