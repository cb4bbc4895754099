"""Pipelines and recipes, as YAML."""
