"""One file for each quantization method, under its published name."""
