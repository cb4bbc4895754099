"""Decoders of other families, whose graph is traced from transformers' code."""
