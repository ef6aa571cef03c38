"""What faults cost stoker, and what they do to its peers."""
