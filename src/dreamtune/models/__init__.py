"""Base models: the table of families, what each must provide, and how one is found and loaded."""
