"""Finds a base model, recognises it, and reads its weights."""
