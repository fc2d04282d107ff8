"""Work on other threads, processes and machines, and the bar that shows its progress."""
