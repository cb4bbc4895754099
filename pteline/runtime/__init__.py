"""Private. Reading and running a .pte on this machine."""
