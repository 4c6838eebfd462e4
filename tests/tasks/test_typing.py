"""mypy accepts right calls and catches wrong ones."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

HEAD = """
from typing import Any, assert_type
from echomq import App, Call, Handle, agather, as_completed, gather

app = App()

@app.task
def bare(a: int, *, b: str = "") -> float: return 0
@app.task(retries=1)
def with_options(a: int, *, b: str = "") -> float: return 0
@app.task
async def bare_async(a: int, *, b: str = "") -> float: return 0
@app.task(retries=1)
async def async_with_options(a: int, *, b: str = "") -> float: return 0
@app.task
def takes_float(x: float) -> None: ...
@app.task
def takes_text(x: str) -> None: ...
@app.batch(size=10)
def lengths(items: list[str]) -> list[int | Exception]: return []

@app.remote("gpu.infer", queue="gpu")
def remote(a: int, *, b: str = "") -> float: raise NotImplementedError
@app.remote("gpu.other")
async def remote_async(a: int, *, b: str = "") -> float: raise NotImplementedError
untyped = app.remote("gpu.any")
@app.on_startup(queues=["gpu"])
def hook() -> int: return 0

async def main() -> None:
"""

# A line that ends in a comment must draw the error of that code, and any other line none.
FOR_EACH_TASK = """
    assert_type(TASK.enqueue(1, b=""), Handle[float])
    assert_type(TASK.using(delay=1).prepare(a=1), Call[float])
    assert_type(TASK.prepare(1).enqueue().result(), float)
    assert_type(await (await TASK.using(group="g").aenqueue(1)).aresult(), float)
    assert_type(gather(app.enqueue_many([TASK.prepare(1)])), list[float])
    assert_type(await agather([TASK.enqueue(1)]), list[float])
    assert_type(next(as_completed([TASK.enqueue(1)])), Handle[float])
    takes_float.prepare(TASK.prepare(1).output)
    takes_text.prepare(TASK.prepare(1).output)  # arg-type
    TASK.enqueue("1")  # arg-type
    TASK.enqueue()  # call-arg
    TASK.enqueue(1, c=2)  # call-arg
    await TASK.aenqueue(1, b=2)  # arg-type
    TASK.using(delay=1).enqueue("1")  # arg-type
    TASK.using(delay="soon")  # arg-type
    TASK.using(retries=1)  # call-arg
    TASK.prepare("1")  # arg-type
    TASK.enqueue(1).result().upper()  # attr-defined
    (await TASK.enqueue(1).aresult()).upper()  # attr-defined
"""

TAIL = """
    assert_type(bare(1), float)
    assert_type(await bare_async(1), float)
    bare("1")  # arg-type
    assert_type(lengths.enqueue("one item").result(), int)
    lengths.enqueue(["a list"])  # arg-type
    app.task(retries="many")  # call-overload
    assert_type(untyped.using(delay=1).enqueue(1, any="thing"), Handle[Any])
    assert_type(hook(), int)
    app.remote("gpu.infer", retries=1)  # call-arg
    App(task_defaults={"timeout": "long"})  # arg-type
"""


def test_mypy_sees_arguments_and_results_through_every_call():
    tasks = ["bare", "with_options", "bare_async", "async_with_options", "remote", "remote_async"]
    program = HEAD + "".join(FOR_EACH_TASK.replace("TASK", task) for task in tasks) + TAIL
    lines = program.splitlines()
    command = [sys.executable, "-m", "mypy", "--config-file=", "--strict"]
    command += ["--follow-imports=silent", "--cache-dir=.mypy_cache/calls", "-c", program]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    errors = re.findall(r"^<string>:(\d+): error: .*\[([\w-]+)\]$", output, re.MULTILINE)
    found = {(lines[int(number) - 1], code) for number, code in errors}
    assert found == {(line, line.rpartition("# ")[2]) for line in lines if "# " in line}, output
