"""Turns a language-model checkpoint into a verified on-device release.

The command line is the public interface. In Python only `__version__` is public; every submodule is private.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
