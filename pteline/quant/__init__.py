"""Private. Calibration text, recipes, encodings, rounding and the quantized simulation."""
