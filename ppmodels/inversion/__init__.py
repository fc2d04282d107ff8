"""The objectives E and G, and the training of a guide by them."""
