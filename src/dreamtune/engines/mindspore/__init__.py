"""Runs the training step in MindSpore. Only `host` may be imported before `host.start` has run."""
