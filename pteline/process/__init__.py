"""Private. Child processes that have deadlines and never outlive their parent."""
