"""Private. What the public functions and the commands both call."""
