"""Private. Prefect flows: order and fan-out."""
