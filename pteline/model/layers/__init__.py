"""A layer type is a module here, whose `describe(builder, x, spec, index)` writes its nodes and returns the last.

The decoder gives it the normed residual, and adds its result to the residual. Its nodes are named `attn` or `mlp` by
their place in the layer, unless it has a `SCOPE`.
"""
