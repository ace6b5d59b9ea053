"""The parts of make_miniature.py: the training data, the training loop, and a module for each model."""
