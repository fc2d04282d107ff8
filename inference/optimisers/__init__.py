"""Optimisers, written as samplers so that the same driver runs them."""
