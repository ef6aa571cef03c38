"""What a function or a dataset holds: its code, its objects, and whether running it changes them."""
