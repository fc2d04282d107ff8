"""The distributions of the Gibbs families, and how to draw from them."""
