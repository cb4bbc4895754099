"""Private. One Prefect task for each stage."""
