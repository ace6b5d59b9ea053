"""How much memory a job takes, and the fastest way to do it that fits."""
