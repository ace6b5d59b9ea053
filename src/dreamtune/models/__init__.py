"""One module a model family: load, encode text, encode images, predict."""
