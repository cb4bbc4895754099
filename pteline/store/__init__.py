"""Private. Artifacts by content, bundles and releases."""
