"""Choose the number of workers, from measurements alone. Nothing here has a clock or does I/O.

Each task reports its wall, CPU and run-queue time, and the consumer its step time and its waits.

1. Start with one worker for each usable core, or with one if workers may use a GPU (``controller``).
2. Estimate what the trainer needs, which is task time over step time plus headroom, and what the cores can run. Tasks
   that wait for I/O justify far more workers than cores (``estimate``).
3. Jump towards the smaller of the two, by up to 4 times (``rules``, ``search``).
4. Check. A jump that does not pay is undone, and the next ones bracket the peak. That finds a disk that slows down
   under load, which no estimate foresees (``trial``, ``search``).
5. Shrink only after four measurements in a row agree. A trainer that never waits gets the fewest workers that keep it
   so (``rules``).
6. Forget. Verdicts expire after 8 s, then ever later up to 240 s, and at once when the tasks change (``search``).

The prefetch depth follows the slowest tasks, and workers retire before the host's or the GPU's memory runs out
(``memory``). ``engine.autotuner`` does the measuring: it carries what was learnt over to the next epoch, and leaves a
pause for validation out of the evidence. ``system.ledger`` gives each loader its share of the machine.
"""

from stoker.tuning.controller import Controller
from stoker.tuning.memory import replacement_reason
from stoker.tuning.messages import MAX_WORKERS, CardMemory, Decision, Limits, Window

__all__ = [
    "MAX_WORKERS",
    "CardMemory",
    "Controller",
    "Decision",
    "Limits",
    "Window",
    "replacement_reason",
]
