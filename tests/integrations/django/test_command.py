import json
import os
from importlib import import_module

import pytest
from django.core.management import CommandError, call_command

from echomq.django import get_app


def refreshed(result):
    result.refresh()
    return result.return_value


def test_the_worker_finds_every_task_and_serves_every_queue(shop, manage):
    reports = import_module("shop.reports")
    shop.NewJob.objects.create(item="tea")
    results = [
        shop.greet.enqueue("you"),
        reports.report.using(queue_name="spare").enqueue(),
        reports.guest.using(backend="default").enqueue(),
    ]
    native = get_app().queue().enqueue(b'["shop.tasks.double", [21]]', keep=60)
    apart = shop.count_apart.enqueue()
    run = manage("--log-json")
    assert run.returncode == 0, run.stderr
    assert [*map(refreshed, results)] == ["hello you", "reported", "welcome"]
    assert get_app().handle(native.id).result(0) == 42
    pid, orders = refreshed(apart)
    assert orders == 1
    assert pid != json.loads(run.stderr.splitlines()[0])["pid"]


def test_supervised_processes_serve_only_the_queues_named(shop, manage):
    served, left = shop.parent_pid.enqueue(), shop.greet.enqueue("you")
    run = manage("--processes", "2", "-q", "default", "-c", "2", "--lease", "30")
    assert run.returncode == 0, run.stderr
    assert refreshed(served) != os.getpid()
    assert run.stderr.count("2 at a time") == 2
    assert shop.greet.get_result(left.id).status == "READY"


def test_it_serves_an_app_of_the_projects_own(shop, manage, url):
    id = get_app().queue().enqueue(b'["shop.native.place", ["tea"]]', keep=60).id
    run = manage("--app", "shop.native:app", "--url", url)
    assert run.returncode == 0, run.stderr
    assert shop.NewJob.objects.get(pk=get_app().handle(id).result(0)).item == "tea"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--concurrency", "0"], "--concurrency"),
        (["--backend", "absent"], "'absent' doesn't exist"),
        (["--app", "shop.absent:app"], "no module 'shop.absent'"),
    ],
)
def test_a_bad_option_is_named(shop, args, message):
    with pytest.raises(CommandError, match=message) as raised:
        call_command("echomq_worker", *args)
    assert raised.value.returncode == 2
