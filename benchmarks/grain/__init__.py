"""stoker's Grain drop-in beside Grain."""
