"""Images, SharedList and label files against their targets."""
