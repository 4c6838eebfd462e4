"""A stored traceback is what Python prints, though its frames are formatted only once."""

import gc
import sys
import traceback
import weakref

import pytest

from echomq.worker.tracebacks import MAX_CACHED_FRAMES, describe, format_error


class Custom(Exception):
    class Inner(Exception):
        pass


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def throw(error):
    raise error


def caught(function, *args):
    try:
        function(*args)
    except BaseException as error:
        return error
    pytest.fail("nothing was raised")


def caused(n, links=1):
    raise KeyError(n) from (caught(caused, n, links - 1) if links else None)


def while_handling(n):
    try:
        throw(Custom(n))
    except Custom:
        throw(Custom.Inner(f"two\nlines {n}"))


def hiding_its_context(n):
    try:
        throw(Custom(n))
    except Custom:
        raise OSError(n, "gone") from None


def in_a_cycle(n):
    first, second = caught(throw, Custom(n)), Custom()
    first.__cause__ = second
    raise second from first


def with_a_note(n):
    error = ValueError()
    error.add_note(f"order {n}")
    raise Custom from caught(throw, error)


def grouped(n):
    inner = ExceptionGroup("inner", [caught(caused, n), Custom("never raised")])
    raise ExceptionGroup(f"order {n}", [caught(throw, inner), *map(Custom, range(20))])


def recursive(n, left=20):
    return recursive(n, left - 1) if left else throw(Custom(n))


FAILURES = {
    "plain": lambda n: throw(ValueError(n)),
    "no message": lambda n: throw(Custom()),
    "two places in a line": lambda n: (1 / (n - 1), 1 / (n - 2)),
    "unprintable": lambda n: throw(Unprintable()),
    "a cause that was never raised": lambda n: exec("raise Custom(n) from Custom()"),
    "a long chain": lambda n: caused(n, 12),
    "syntax": lambda n: compile(f"{n} +", "text", "exec"),
    "attribute": lambda n: n.bit_lenght,
    "name": lambda n: eval("cuaght"),
    "import": lambda n: exec("from os import pth"),
    "the same code in two files": lambda n: exec(compile("1 / 0", f"file{n}", "exec")),
    **{
        each.__name__: each
        for each in (caused, while_handling, hiding_its_context, in_a_cycle, with_a_note)
    },
    "grouped": grouped,
    "recursive": recursive,
}


@pytest.mark.parametrize("name", FAILURES)
def test_the_text_is_what_python_prints(name):
    for n in (1, 2, 1):
        error = caught(FAILURES[name], n)
        expected = "".join(traceback.format_exception(error))
        assert format_error(error, error.__traceback__) == expected


def test_a_limit_on_tracebacks_holds_from_when_it_is_set(monkeypatch):
    error = caught(caused, 1)
    whole = describe(error)[1]
    monkeypatch.setattr(sys, "tracebacklimit", 1, raising=False)
    assert whole != describe(error)[1] == "".join(traceback.format_exception(error))


@pytest.mark.parametrize("fail", [caused, grouped])
def test_frames_are_formatted_once(fail, monkeypatch):
    describe(caught(fail, 1))
    formatted = []
    monkeypatch.setattr(traceback.StackSummary, "format_frame_summary", formatted.append)
    assert "KeyError: 2" in describe(caught(fail, 2))[1]
    assert not formatted


def test_no_locals_are_kept_and_code_is_not_kept_for_ever():
    code, local = compile("1 / 0", "first", "exec"), Custom()
    describe(caught(exec, code, {"local": local}))
    code, local = weakref.ref(code), weakref.ref(local)
    gc.collect()
    assert local() is None
    for depth in range(100, 102 + MAX_CACHED_FRAMES // 100):
        describe(caught(recursive, 1, depth))
    gc.collect()
    assert code() is None
