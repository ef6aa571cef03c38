"""``stoker demo``: train one small model with each loader in turn, and compare."""
