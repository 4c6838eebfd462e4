"""The tasks, which an app of either ORM declares."""

import asyncio
from typing import Any, NamedTuple

from echomq import App, Fail, Task
from tools.chaos.outbox.records import note_start


async def confirm(name: str, seconds: float = 0) -> str:
    note_start(name)
    await asyncio.sleep(seconds)
    return name


def mail(name: str) -> str:
    note_start(name)
    return name


async def join(name: str, results: list[str]) -> None:
    note_start(name)
    if results != [f"{name}.1", f"{name}.2"]:
        raise Fail(f"{name} was given {results}")


class Tasks(NamedTuple):
    confirm: Task[..., Any, Any]
    mail: Task[..., Any, Any]
    join: Task[..., Any, Any]


def declare(app: App) -> Tasks:
    """With `keep=0` a finished job leaves nothing that could turn a second one away."""
    return Tasks(
        app.task(confirm, queue="orders", keep=0),
        app.task(mail, queue="mail", keep=86_400),
        app.task(join, queue="sums", keep=0),
    )
