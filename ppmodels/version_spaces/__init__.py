"""What users call to sample, measure and draw a version space."""
