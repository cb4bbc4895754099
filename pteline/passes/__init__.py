"""Private. Transformations of `torch.export` graphs."""
