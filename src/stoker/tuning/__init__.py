"""How many workers: pure logic over measurements, and the budget it works within."""
