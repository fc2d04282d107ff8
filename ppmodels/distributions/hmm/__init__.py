"""The distribution of a hidden Markov model, and its recursions."""
