"""What a table's cells and columns hold, and how they become numbers. Nothing here needs torch."""
