"""What explaining costs a training loop."""
