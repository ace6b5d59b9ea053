"""What the command line and `import dreamtune` both call: each function is a short recipe of the parts below it."""
