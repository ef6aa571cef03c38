"""What ``stoker run`` says and saves when the program ends."""
