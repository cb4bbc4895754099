"""Private. Everything that can be decided and checked before the long work."""
