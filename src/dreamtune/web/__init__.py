"""`dreamtune ui`. `pages` builds the widgets; the rest knows no NiceGUI, but for `site`."""
