"""What a task costs, locally and on Ray, and what a call of a shared model costs."""
