"""A run's life: what is checked and planned, its folder, its state, its result, and all that it writes."""
