import pytest

from tests.explain.memory import cases


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return cases.outcomes("cuda_programs", tmp_path_factory.mktemp("cuda"))


@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", cases.names("cuda_programs"))
def test_on_a_pretended_gpu(outcomes, name):
    assert not outcomes[name], outcomes[name]
