"""What can run the training step in place of PyTorch."""
