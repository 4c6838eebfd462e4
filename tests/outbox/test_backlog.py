"""The backlog, as an operator sees it with only the server's URL, and `echomq outbox`."""

import json

import pytest
import sqlalchemy as sa
from click.testing import CliRunner
from starlette.testclient import TestClient

from echomq import inspection
from echomq.cli import main, session
from echomq.outbox import backlog
from echomq.sqlalchemy import Outbox
from echomq.web import Dashboard
from echomq.worker import heartbeat
from tests.outbox.support import ONLY_SQLITE, leave
from tools.waiting import wait_until


@pytest.fixture
def cli(url, monkeypatch):
    monkeypatch.setattr(heartbeat, "EVERY", 0.05)

    def run(line, code=0):
        result = CliRunner().invoke(main, line.split(), env={"ECHOMQ_URL": url})
        assert result.exit_code == code, result.output
        return result.output

    return run


@pytest.fixture
def damaged(outbox, echo):
    leave(outbox, [echo.prepare(1), echo.prepare(2)])
    with outbox.engine.begin() as connection:
        connection.execute(outbox.table.update().values(body=b"?"))
    outbox.relay()


@pytest.mark.parametrize(**ONLY_SQLITE)
def test_failing_rows_show_everywhere_and_count_once(app, damaged, work, cli):
    work(), work()
    wait_until(lambda: sum(len(w.outboxes) for w in inspection.workers(app.bus)) == 2, "reports")
    [found] = json.loads(cli("stats --json"))[0]["outboxes"]
    assert (found["waiting"], found["failing"]) == (2, 2)
    assert "outbox echomq_outbox: 2 rows waiting" in cli("stats")
    assert "2 rows cannot be sent: InvalidInput: row 1" in cli("doctor", 1)
    labels = f'{{id="{found["id"]}",outbox="echomq_outbox"}}'
    assert f"echomq_outbox_failing_rows{labels} 2.0" in cli("metrics --once")
    with TestClient(Dashboard(app.bus, authorize=lambda _: True)) as client:
        assert "2 rows cannot be sent" in client.get("/").text


@pytest.mark.parametrize(**ONLY_SQLITE)
def test_a_table_that_cannot_be_read_is_a_failure(app, engine, echo, work, cli):
    Outbox(app, engine)
    work()
    assert echo.enqueue(1).result(10) == (1,)
    wait_until(lambda: inspection.outboxes(app.bus), "a report")
    assert "echomq_outbox is missing" in cli("doctor", 1)
    assert "echomq_outbox_rows{" not in cli("metrics --once")


def test_a_large_backlog_is_estimated_and_one_for_elsewhere_is_found(outbox, echo, monkeypatch):
    monkeypatch.setattr(backlog, "_COUNTED", 10)
    leave(outbox, [echo.prepare(n) for n in range(25)])
    figures = backlog.measure(outbox.current_relay)
    assert (figures["waiting"], figures["is_estimate"]) == (25, True)
    assert backlog.stranded(outbox.current_relay) == ""
    with outbox.engine.begin() as connection:
        connection.execute(sa.update(outbox.table).values(destination="old:6379/0/echomq"))
    assert backlog.measure(outbox.current_relay) == {}
    assert backlog.stranded(outbox.current_relay) == "old:6379/0/echomq"


@pytest.mark.parametrize(**ONLY_SQLITE)
def test_the_command_lists_retries_and_discards(app, damaged, cli, monkeypatch):
    monkeypatch.setattr(session, "load_app", lambda _: app)
    assert "shop.echo  refused 1 time: InvalidInput" in cli("outbox list shop:app --failing")
    assert "2 rows" in cli("outbox retry shop:app")
    assert "Discarded 1 row" in cli("outbox discard shop:app 1 7", 1)
    assert [row["number"] for row in json.loads(cli("outbox list shop:app --json"))] == [2]
    assert "Moved 0 rows" in cli("outbox adopt shop:app elsewhere")
    assert "'shop.db/echomq_outbox'" in cli("outbox list shop:app --table other", 2)


@pytest.mark.parametrize(**ONLY_SQLITE)
def test_a_job_that_is_not_found_may_be_in_the_outbox(outbox, damaged, cli):
    assert "echomq outbox list" in cli(f"job {outbox.waiting()[0].id}", 1)
