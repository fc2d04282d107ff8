"""The families' own distributions, with their closed forms beside them."""
