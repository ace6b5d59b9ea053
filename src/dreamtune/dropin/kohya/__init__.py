"""kohya's sd-scripts."""
