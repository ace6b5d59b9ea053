"""Runs the training step in MindSpore. Only `limits` and `host` may be imported before `host.start` has run."""
