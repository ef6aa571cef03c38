"""Who took which memory, step by step."""
