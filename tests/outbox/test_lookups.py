"""Asking by its id for a job whose row is still in the table."""

import pytest
from starlette.testclient import TestClient

from echomq.web import JobsAPI
from tests.outbox.support import ONLY_SQLITE, leave

pytestmark = pytest.mark.parametrize(**ONLY_SQLITE)


def test_the_http_api_finds_it(app, outbox, echo):
    read, cancelled, discarded = leave(outbox, [echo.prepare(n) for n in range(3)])
    outbox.discard(3)
    client = TestClient(
        JobsAPI(app, token="x" * 24), headers={"Authorization": "Bearer " + "x" * 24}
    )
    assert client.get(f"/jobs/{read}").json().get("state") == "pending"
    assert client.post(f"/jobs/{cancelled}/cancel?queue=default").status_code == 200
    assert app.handle(cancelled).status().state == "cancelled"
    assert client.get(f"/jobs/{discarded}").status_code == 404
