"""Methods scored side by side on held-out rows."""
