"""The linear-Gaussian model in closed form."""
