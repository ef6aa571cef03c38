import os

import pytest

from tests.released import sources


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        sources.write_inputs()
    return folder


@pytest.fixture(autouse=True)
def beside_the_inputs(inputs, tmp_path, monkeypatch):
    """Each test has a current folder of its own, with links to the input files."""
    for name in os.listdir(inputs):
        (tmp_path / name).symlink_to(inputs / name)
    monkeypatch.chdir(tmp_path)
