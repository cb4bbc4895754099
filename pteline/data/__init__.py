"""Private. Calibration and validation text, from the files that users have."""
