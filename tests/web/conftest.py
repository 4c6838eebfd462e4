import pytest

import echomq
from echomq.web import Dashboard
from tests.web.client import Browser


@pytest.fixture
def app(url, clock):
    with echomq.App(url, clock=clock) as app:
        yield app


@pytest.fixture
def browser(app):
    return Browser(Dashboard(app, authorize=lambda request: True))
