from datetime import UTC, datetime

import pytest

from echomq import App, InvalidInput


def test_defaults_go_under_a_tasks_own_options():
    app = App(task_defaults={"timeout": 300, "retries": 1, "queue": "shop", "keep": 60})
    plain, own = app.task(len, name="plain"), app.task(len, name="own", timeout=None, keep=0)
    assert (plain.policy.timeout, plain.policy.retries, plain.queue) == (300, 1, "shop")
    assert (own.policy.timeout, own.policy.retries) == (None, 1)
    remote = app.remote("theirs")
    assert [task.prepare("").options.keep for task in (plain, own, remote)] == [60, 0, 86_400]
    assert remote.queue == "default"


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ({"timout": 1}, "'timout' is not an option"),
        ({"timeout": "long"}, "timeout must be seconds"),
        ({"executor": "fibre"}, "executor must be"),
        ({"queue": "a b"}, "a queue's name"),
        ({"max_wait": 1}, "give debounce= too"),
        ({"name": "all"}, "a name of its own"),
        ({"expires": datetime(2100, 1, 1, tzinfo=UTC)}, "must be a duration"),
        ([("timeout", 1)], "is a dict"),
    ],
)
def test_they_are_checked_at_once(defaults, message):
    with pytest.raises(InvalidInput, match=f"task_defaults.*{message}"):
        App(task_defaults=defaults)


def test_each_kind_of_task_takes_those_that_apply_to_it(echomq_kit):
    by_tenant = dict.fromkeys(["group", "unique"], lambda tenant: tenant)
    others = {"debounce": 1, "max_wait": 5, "executor": "async", "queue": "shop", "retries": 2}
    app, ran = App(task_defaults=by_tenant | others), []

    @app.task
    async def bill(tenant): ...

    @app.task(throttle=9, queue="other")
    def remind(tenant): ...

    @app.task
    def greet(person): ...

    @app.batch(wait=0)
    def index(items):
        ran.extend(items)

    @app.cron("* * * * *")
    def tick():
        ran.append("tick")

    @app.on_outcome("completed", tasks=[remind])
    def hear(outcome):
        ran.append("heard")

    assert {task.policy.retries for task in app.tasks.values()} == {2}
    assert [task.policy.executor for task in (bill, greet)] == ["async", "thread"]
    billed, reminded, greeted = (task.prepare("acme").options for task in (bill, remind, greet))
    assert (billed.group, billed.debounce, reminded.debounce) == ("acme", 5_000_000, 0)
    assert (greeted.group, greeted.unique, greeted.debounce) == (None, None, 0)
    assert hear.stored.queue == ""
    kit = echomq_kit(app)
    remind.enqueue("acme"), index.enqueue("a"), index.enqueue("b")
    kit.advance(60)
    kit.drain()
    assert sorted(ran) == ["a", "b", "heard", "tick"]
