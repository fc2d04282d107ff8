"""The torch operations that can be lowered to the graph."""
