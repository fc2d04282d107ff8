"""The objectives E and G, and guides that invert a simulator by them."""
