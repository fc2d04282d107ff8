"""The command line, and the reading of its tables."""
