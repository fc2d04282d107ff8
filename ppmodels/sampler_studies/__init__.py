"""Studies of samplers: their cost and error on targets, and their calibration."""
