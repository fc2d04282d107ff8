"""The graph of one chain's computation, its simplifications and its gradient."""
