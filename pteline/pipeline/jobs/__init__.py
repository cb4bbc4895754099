"""The work of each stage. Every job runs in a child process and fills the folder `out`."""
