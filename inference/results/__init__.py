"""A Posterior, with its diagnostics, its predictions and its export."""
