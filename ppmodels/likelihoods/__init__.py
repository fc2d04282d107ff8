"""How a network's outputs become a distribution over the target, one to a file."""
