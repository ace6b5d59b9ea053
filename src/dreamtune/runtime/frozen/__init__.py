"""Linear layers that never learn, and so may be quantised, or lie in system memory until they are needed."""
