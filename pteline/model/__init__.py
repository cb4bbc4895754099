"""Private. The decoder, in plain PyTorch."""
