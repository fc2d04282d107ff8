"""The parts of a saved model: its container, its values and its process. See docs/saving.md."""
