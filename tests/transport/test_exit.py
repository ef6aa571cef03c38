"""Objects that die while the interpreter exits, when the names of stoker's modules may be None already."""

import pytest

from tests.support import run_script

BATCH = """
    import numpy as np, stoker

    loader = stoker.Loader(range(16), 4, transform=lambda _: np.zeros(600_000, np.uint8), workers=1)
    for kept in loader:
        pass
    loader.report()
"""
MAPPED_FILE = """
    from stoker.system import mapped

    kept = mapped.map_file(open(__file__, "rb"))
"""
EVENT_LOOP = """
    from stoker.mapping.coroutines import EventLoop

    kept = EventLoop()
"""
GRAIN_ARRAY = """
    import numpy as np
    from stoker.grain import shared_arrays

    kept = shared_arrays.as_shared(np.arange(4))
    print(kept.metadata.name)
"""
OUTLIVE = """
    import os, sys

    # Python empties the modules that something still refers to, the latest first, and os after all of stoker's.
    os.kept, os.modules = kept, [module for name, module in sys.modules.items() if name.startswith(sys.argv[1])]
"""


@pytest.mark.parametrize(
    ("source", "emptied"),
    [
        pytest.param(BATCH, "stoker.system", id="batch, system"),
        pytest.param(BATCH, "stoker", id="batch"),
        pytest.param(MAPPED_FILE, "stoker", id="mapped file"),
        pytest.param(EVENT_LOOP, "stoker", id="event loop"),
        pytest.param(GRAIN_ARRAY, "stoker", id="grain array"),
    ],
)
def test_an_object_that_outlives_its_module_dies_in_silence(tmp_path, source, emptied):
    assert run_script(tmp_path, source + OUTLIVE, emptied).stderr == ""
