"""Every public name is in the API reference, with a docstring whose examples run."""

import doctest
import importlib
import inspect
import re

import pytest

import echomq
from tools import api

MODULES = ["echomq", "echomq.django", "echomq.sqlalchemy", "echomq.web"]
SETUP = re.search(r"```python\n(.*?)```", (api.PAGES / "index.md").read_text(), re.DOTALL)[1]


def entries(name):
    """The name and its members. An asyncio twin has the docstring of its method."""
    entry = api.entry_for(name)
    return [entry, *(api.members(entry.value) if inspect.isclass(entry.value) else ())]


def faults_of(entry):
    if not entry.doc:
        yield f"{entry.name} has no docstring"
    names = [parameter.name for parameter in api.parameters(entry.value)]
    section = re.search(r"^Args:\n((?: .*\n?)+)", entry.doc, re.MULTILINE)
    described = re.findall(r"^    \**(\w+):", section[1], re.MULTILINE) if section else []
    for name in names:
        if name not in described and f"`{name}`" not in entry.doc:
            yield f"{entry.name} does not describe its parameter {name}"
    for name in {*described} - {*names}:
        yield f"{entry.name} describes {name}, which is not a parameter"


@pytest.mark.parametrize("module", MODULES)
def test_every_exported_name_is_in_the_reference(module):
    exported = {f"{module}.{name}" for name in importlib.import_module(module).__all__}
    assert exported - {"echomq.ids", "echomq.model"} <= {*api.listed_names()}


def test_every_public_name_and_parameter_is_documented():
    faults = [
        f"{name}: {fault}"
        for name in api.listed_names()
        for entry in entries(name)
        for fault in faults_of(entry)
    ]
    assert not faults, "\n".join(["Document these, or list them in tools/api.py:", *faults])


@pytest.mark.parametrize(
    ("owner", "name"), [(echomq.Queue, "claim"), (echomq.Handle, "result"), (echomq, "gather")]
)
def test_help_shows_an_asyncio_twin_with_its_name_and_docstring(owner, name):
    blocking, twin = getattr(owner, name), getattr(owner, f"a{name}")
    assert "Args:" in twin.__doc__
    assert (twin.__name__, twin.__doc__) == (f"a{name}", blocking.__doc__)
    assert inspect.signature(twin) == inspect.signature(blocking)


EXAMPLES = {
    entry.doc: f"{name}-{entry.name}"
    for name in api.listed_names()
    for entry in entries(name)
    if ">>>" in entry.doc
}


@pytest.mark.parametrize("doc", EXAMPLES, ids=EXAMPLES.get)
def test_the_example_runs(doc, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    exec(SETUP, names)
    example = doctest.DocTestParser().get_doctest(doc, names, EXAMPLES[doc], None, 0)
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0
