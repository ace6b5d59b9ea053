"""`dreamtune ui`. What is in `pages` draws; the rest knows no NiceGUI."""
