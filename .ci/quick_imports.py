"""Pause the garbage collector while a large peer is imported. ``run`` puts this into every interpreter of its venv.

The tests import these hundreds of times, and a quarter of each import goes to walking objects that are there for good.
Nothing is frozen, so whatever a test drops is still collected, at exit too.
"""

import gc
import sys
from importlib.machinery import PathFinder, SourceFileLoader

PEERS = {
    *("accelerate", "albumentations", "datasets", "dgl", "grain", "jax", "lightning", "numba", "orbax", "pandas"),
    *("pytorch_lightning", "ray", "scipy", "sklearn", "tensordict", "timm", "torch", "torch_geometric", "torchdata"),
    *("torchvision", "transformers"),
}
MANY_OBJECTS = 20_000


class Loader(SourceFileLoader):
    def exec_module(self, module):
        collects = gc.isenabled()
        gc.disable()
        try:
            super().exec_module(module)
        finally:
            if gc.get_count()[0] > MANY_OBJECTS and not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()  # They are now in the oldest generation, without a walk.
            if collects:
                gc.enable()


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name.partition(".")[0] not in PEERS or not gc.isenabled():
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is not None and type(spec.loader) is SourceFileLoader:
            spec.loader = Loader(name, spec.origin)
        return spec


sys.meta_path.insert(sys.meta_path.index(PathFinder), Finder)
