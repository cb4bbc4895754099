"""Private. Steps, the keys that name their results, and building one in a child process."""
