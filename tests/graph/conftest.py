import os

import pytest

from tests.device.stand_in import keep_busy, stand_in  # noqa: F401

os.environ.setdefault("DGLBACKEND", "pytorch")  # Otherwise DGL writes a settings file into the home folder.


@pytest.fixture
def dgl_with_cuda(request):
    """The DGL on PyPI is built without it."""
    if request.node.get_closest_marker("gpu"):
        from stoker.dgl import dgl

        try:
            dgl.graph(([0], [0])).to("cuda")
        except dgl.DGLError:
            pytest.skip("needs a CUDA build of DGL")
