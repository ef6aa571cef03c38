"""A repeated call finds the release's folder by its hash, and goes on from what is in it.

The two are tested apart, because only the hash depends on the versions of Python and of other packages.
"""

import shutil
import zipfile

import pytest

from tests.released import maps
from tests.released.stored import ARTEFACTS, recorded, seed_globals


@pytest.mark.parametrize("name", maps.MAPS)
def test_the_same_call_names_the_same_folder(name):
    """The hash covers stoker's version, and the module, name and attributes of its classes that a call holds."""
    old = recorded("maps")[name]
    maps.MAPS[name]("output")
    if maps.names_in("output") != old["names"] and maps.versions(name) != old["versions"]:
        pytest.skip(f"the hash was made with {old['versions']}, and depends on those")
    assert maps.names_in("output") == old["names"]


@pytest.mark.parametrize("stage", ["half-finished", "finished"])
@pytest.mark.parametrize("name", maps.STORED)
def test_a_map_keeps_its_seeds_and_redoes_no_finished_row(name, stage):
    maps.MAPS[name]("probe")
    with zipfile.ZipFile(ARTEFACTS / "maps.zip") as archive:
        archive.extractall("stored")
    shutil.copytree(f"stored/{name}/{stage}", f"output/.stoker/{maps.folder_in('probe').name}")
    seed_globals(2)
    assert maps.outcome(name, "output") == recorded("maps")[name][stage]
