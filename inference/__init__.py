"""Inference for any Pyro model. Nothing here knows about processes or estimators."""
