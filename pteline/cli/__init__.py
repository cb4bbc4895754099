"""Private. The command line. Heavy libraries are imported only after the input has been checked."""
