"""A model's compiled density: the choice of back end, and the check of each build."""
