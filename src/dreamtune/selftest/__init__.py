"""`dreamtune doctor --test`: short training runs that show whether this machine trains correctly."""
