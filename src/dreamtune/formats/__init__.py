"""How weights are named and laid out in the files that other programs read."""
