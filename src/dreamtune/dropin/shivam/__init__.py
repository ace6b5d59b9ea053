"""ShivamShrirao's fork of diffusers."""
