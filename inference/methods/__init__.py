"""The methods that take any Pyro model."""
