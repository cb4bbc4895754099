"""Private. Finding devices, and running a file on them. Only the host's driver imports torch."""
