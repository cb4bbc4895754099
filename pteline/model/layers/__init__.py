"""A layer type is a module here, whose `describe(builder, x, spec, index)` writes its nodes and returns the last.

The decoder gives it the normed residual, and adds its result to the residual.
"""
