"""Samplers, each written in torch for one chain, and the driver that runs them."""
