"""Private. What a pipeline and a lab tell each other about a run on a device. Nothing here imports torch."""
