"""Private. The one form that every model has: a graph in blocks, its interpreter, and passes on it."""
