"""Private. The six stages as a graph of cached steps, free of Prefect."""
