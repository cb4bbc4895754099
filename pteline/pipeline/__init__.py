"""Private. Planning a run, carrying out its steps, and what it leaves."""
