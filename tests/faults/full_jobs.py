"""Jobs that write to their server in each way that a job can. Job processes import this too."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import echomq
from echomq import current

app = echomq.App("memory://")
runs = Counter()  # Of the steps that ran in this process.
task = app.task(keep=0, retries=0)


@task
async def leaf(n, ballast=b""):
    return n


@app.task(keep=0, retries=0, queue="later")
async def later(n, ballast=b""):
    runs["later", n] += 1


@app.task(retries=0)
async def parent(n, ballast=b""):
    assert await current().agather("child", [leaf.prepare(n, ballast)]) == [n]


@task
async def tree(n, ballast, depth=2):
    if depth:
        await current().agather("children", [tree.prepare(n, ballast, depth - 1) for _ in "ab"])


@task
async def chain(n, ballast, depth=2):
    for _ in range(2 * bool(depth)):
        await chain.aenqueue(n, ballast, depth - 1)


def counted(name, size):
    runs[name] += 1
    return bytes(size)


@task
async def sleeper(n, ballast):
    for stage in range(3):
        await current().astep(f"step {stage}", counted, (n, stage), len(ballast))
        await current().asleep(f"sleep {stage}", 0.1)


@task
async def hoarder(n, steps, size):
    for step in range(steps):
        await current().astep(f"step {step}", counted, (n, step), size)


@task
async def waiter(n, ballast):
    await current().await_for("go")
    await current().astep("after", counted, n, len(ballast))


@task
async def wide(n, count):
    await current().agather("children", [leaf.prepare(m, bytes(2000)) for m in range(count)])


def write_everything(raw):
    job = current()
    assert job.step("step", os.getpid) > 0
    assert job.gather("children", [leaf.prepare(1), leaf.prepare(leaf.prepare(2).output)]) == [1, 2]
    later.enqueue("small")
    later.enqueue("uploaded", bytes(40_000))
    later.using(unique="key", delay=0.01).enqueue("with options")
    later.enqueue("in a flow", leaf.prepare(0).output)
    app.enqueue_many([later.prepare("one of many")])
    app.queue(raw).enqueue(b"raw")
    app.queue(raw).enqueue_many([b"raw", bytes(40_000)])


on_a_thread = app.task(write_everything, name="on a thread", keep=0, retries=0)


@app.task(keep=0, retries=0, executor="process")
def in_a_process(raw):
    write_everything(raw)


@app.task(keep=0, retries=0, executor="process")
def from_its_own_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(later.enqueue, 0).result()


def fan_out(count):
    for n in range(count):
        later.enqueue(n, bytes(10_000))


@app.task(keep=0, retries=0, timeout=1.5)
def fan_out_on_a_thread(count):
    fan_out(count)


@app.task(keep=0, retries=0, timeout=1.5, executor="process")
def fan_out_in_a_process(count):
    fan_out(count)


@app.task(keep=0, retries=0, timeout=1.5)
async def fan_out_on_the_loop(count):
    for n in range(count):
        await later.aenqueue(n, bytes(10_000))


api, tenant = app.limiter("api", concurrency=2), app.limiter("tenant", rate="100000/min")


@app.task(keep=0, retries=0, limits=[api, tenant.using(key=lambda n: n % 50)])
async def limited(n, ballast=b""):
    await current().aspend(tenant, 2)
    if ballast:
        await limited.aenqueue(n)
