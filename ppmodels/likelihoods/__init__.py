"""The likelihoods, one to a file. `table.py` finds them."""
