"""Importing this has Grain fork its workers from a server that has imported Grain, which saves seconds for each."""

import multiprocessing
import types

from absl import flags
from grain._src.python.dataset.transformations import process_prefetch

flags.FLAGS.mark_as_parsed()  # Grain reads its flags as it starts workers.
multiprocessing.set_forkserver_preload([__name__, "tests.grain.pipelines", "tests.grain.datasets"])
process_prefetch.mp = types.SimpleNamespace(get_context=lambda _: multiprocessing.get_context("forkserver"))
process_prefetch._PARENT_EXHAUSTED_WAIT_S = 0.01
