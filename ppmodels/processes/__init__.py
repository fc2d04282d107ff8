"""Families of processes, one to a file."""
