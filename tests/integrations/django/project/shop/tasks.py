import asyncio
import functools
import os
import threading

from asgiref.sync import sync_to_async
from django.db import connections, transaction

from echomq import Snooze, current
from echomq.django import get_app
from echomq.django.framework import tasks
from shop.models import NewJob

task = tasks.task
used_connections = []
meeting = threading.Barrier(2, timeout=30)


class OutOfStock(Exception):
    pass


@task
def echo(*args, **kwargs):
    return args, kwargs


@task(queue_name="mail", priority=5)
async def greet(name):
    await asyncio.sleep(0)
    return f"hello {name}"


@task(takes_context=True)
def sell(context, failures):
    if context.attempt <= failures:
        raise OutOfStock(f"attempt {context.attempt}")
    result = context.task_result
    seen = result.id, result.status, result.task.queue_name, result.task.priority
    return [context.attempt, len(result.errors), *seen]


@task(takes_context=True)
def nap(context):
    if current().job.attempts == 1:
        raise Snooze
    return context.attempt


@task(takes_context=True)
def look_at_self(context):
    result = look_at_self.get_result(context.task_result.id)
    return result.status, result.attempts


@task
async def hang():
    await asyncio.Event().wait()


@task
def return_a_set():
    return {1}


def use_database(fail=False):
    NewJob.objects.count()
    used_connections.append(connections["default"])
    if fail:
        raise OutOfStock


@task
def query(fail=False):
    use_database(fail)


@task
async def meet():
    await sync_to_async(use_database)()
    await sync_to_async(meeting.wait)()


@task
def count_apart():
    return os.getpid(), NewJob.objects.count()


@task
def parent_pid():
    return os.getppid()


@get_app().task
def double(n: int) -> int:
    return 2 * n


def with_region(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("north", *args, **kwargs)

    return wrapper


@task
@with_region
def archive(region, order_id):
    return [region, order_id]


@task
@with_region
async def archive_later(region, order_id):
    await asyncio.sleep(0)
    return [region, order_id]


@task(priority=100)
def follow_up():
    return echo.enqueue("next").id


@task
def count(alias):
    return NewJob.objects.using(alias).count()


@task
async def count_later(alias):
    return await NewJob.objects.using(alias).acount()


@task
def count_in_process(alias):
    return count.func(alias)


@task
def restock(alias):
    for keeps in (False, True):
        with transaction.atomic(alias):
            NewJob.objects.using(alias).create(item="restocked")
            id = count.enqueue(alias).id
            transaction.set_rollback(not keeps, alias)
    return id


@task
def restock_and_crash(alias):
    with transaction.atomic(alias):
        transaction.on_commit(lambda: os._exit(1), alias)
        if not NewJob.objects.using(alias).exists():
            NewJob.objects.using(alias).create(item=count.enqueue(alias).id)
        else:
            transaction.set_rollback(True, alias)
