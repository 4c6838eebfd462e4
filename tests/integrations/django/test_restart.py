"""Jobs outlive a restart of PostgreSQL."""

import threading

import pytest
from django.db import connections

from echomq import Worker
from echomq.django import database
from echomq.django.backend import load
from tools.postgres import Postgres
from tools.waiting import wait_until


@pytest.fixture(scope="module")
def own_postgres():
    with Postgres() as server:
        yield server


def statuses(results):
    def are_finished():
        for result in results:
            result.refresh()
        return all(result.is_finished for result in results)

    wait_until(are_finished, "the jobs to finish")
    return {result.status for result in results}


@pytest.mark.parametrize(
    "settings",
    [{"CONN_MAX_AGE": 600}, {"OPTIONS": {"pool": {"min_size": 8}}}],
    ids=["persistent", "pool"],
)
def test_no_job_dies_after_or_during_a_restart(shop, add_database, own_postgres, settings, caplog):
    alias = add_database(own_postgres.create_database(), **settings)
    worker = Worker(load(), ["default"])
    thread = threading.Thread(target=worker.run)
    thread.start()

    def enqueue():
        return [task.enqueue(alias) for task in [shop.count] * 36 + [shop.count_later] * 12]

    try:
        assert statuses(enqueue()) == {"SUCCESSFUL"}
        own_postgres.restart()
        assert statuses(enqueue()) == {"SUCCESSFUL"}
        own_postgres.stop()
        results = enqueue()
        wait_until(lambda: "refused" in caplog.text, "a connection to be refused")
        own_postgres.start()
        assert statuses(results) == {"SUCCESSFUL"}
    finally:
        own_postgres.start()
        worker.stop()
        thread.join()


def test_a_long_outage_fails_only_jobs_that_query(
    shop, add_database, own_postgres, drain, monkeypatch
):
    monkeypatch.setattr(database, "WAIT_FOR_DATABASE", 0.1)
    monkeypatch.setattr(database, "_outages", {})
    alias = add_database(own_postgres.create_database())
    monkeypatch.setitem(connections[alias].settings_dict, "NAME", "dropped")
    drain(querying := shop.count.enqueue(alias), other := shop.echo.enqueue())
    assert (querying.status, other.status) == ("FAILED", "SUCCESSFUL")
    assert querying.errors[0].exception_class_path == "django.db.utils.OperationalError"


def test_a_job_that_does_not_query_checks_no_connection(
    shop, add_database, own_postgres, drain, monkeypatch
):
    alias, checks = add_database(own_postgres.create_database(), CONN_MAX_AGE=600), []
    monkeypatch.setattr(type(connections[alias]), "is_usable", lambda _: not checks.append(1))
    drain(shop.count.enqueue(alias), *(shop.echo.enqueue() for _ in range(20)))
    assert checks == []
