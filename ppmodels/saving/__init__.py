"""The parts of a saved estimator: its process, and the check of it. See docs/saving.md."""
