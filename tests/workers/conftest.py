import pytest


@pytest.fixture(params=["fork", "clean"])
def start(request):
    return request.param
