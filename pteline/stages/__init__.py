"""Private. One module for each stage, from typed inputs to a typed result, with no Prefect."""
