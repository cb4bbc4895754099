"""Private. Checkpoints wherever they are kept: what version is there, and a copy of it on this machine."""
