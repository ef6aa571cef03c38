"""How many workers: pure logic over measurements, and the budget it works within."""

from stoker.tuning.controller import Controller
from stoker.tuning.memory import replacement_reason
from stoker.tuning.messages import MAX_WORKERS, Card, Decision, Limits, Window

__all__ = [
    "MAX_WORKERS",
    "Card",
    "Controller",
    "Decision",
    "Limits",
    "Window",
    "replacement_reason",
]
