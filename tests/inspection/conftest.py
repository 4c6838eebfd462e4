import pytest

from echomq import App


@pytest.fixture(params=["memory", "server"])
def app(request, clock):
    url = "memory://" if request.param == "memory" else request.getfixturevalue("url")
    with App(url, clock=clock) as app:
        yield app
