import pytest

from tests.sources.images.pictures import encoded, photograph, write


@pytest.fixture(scope="module")
def files():
    return {f"{'abc'[at // 4]}/{at:02}.jpg": encoded(photograph(at % 3, (150 + at, 110))) for at in range(12)}


@pytest.fixture(scope="module")
def tree(tmp_path_factory, files):
    return write(tmp_path_factory.mktemp("tree"), files)
