"""What a command tells whoever is watching, and how they stop it."""
