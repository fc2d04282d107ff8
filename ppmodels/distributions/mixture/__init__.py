"""The distributions of a mixture, and its generative fit by EM."""
