"""How much memory training and generating take, and the fastest way to do each that fits."""
