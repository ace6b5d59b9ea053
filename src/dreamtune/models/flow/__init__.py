"""The flow-matching transformers: what they share, their rows, and one file a family."""
