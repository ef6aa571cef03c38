"""``stoker tune``: sweep worker and thread counts for a torch, Grain or stoker loader."""
