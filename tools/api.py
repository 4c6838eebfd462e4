"""The public API and its docstrings, for the site's reference and for the test that checks it.

A page in `docs/reference/api/` lists a name with a line such as "- `echomq.App`".
"""

import ast
import dataclasses
import functools
import inspect
import itertools
import pkgutil
import re
import sys
import typing
from pathlib import Path

PAGES = Path(__file__).parents[1] / "docs" / "reference" / "api"
ENTRY = re.compile(r"^- `(echomq\.[\w.]+)`$", re.MULTILINE)

# Members that only EchoMQ's upper layers use, by the class that defines them. Methods that take
# a `Style` are left out without being listed.
INTERNAL = {
    "App": "hints codec_for declared_handlers version declared_queues checked_queue_name",
    "Attempt": "task queue root suspension lease",
    "BaseOutbox": "current_relay may_have_rows write committed handle",
    "Call": "options payload wiring ungrouped",
    "Context": "claimed granted_at",
    "Durable": "journal emitter records_used has_unsaved_work",
    "Filter": "reads_payloads accepts accepts_row accepts_payload accepts_task",
    "Handle": "remember",
    "Limiter": "backend",
    "Task": """batch is_remote limits checked_queue hints parameter_hints check_shape
        remember_shape parameter_names deriver limits_of start_record""",
}
# Classes that are mostly internal, and the members that users do need.
ONLY = {
    "Backend": "app",
    "Broker": "snapshot",
    "Connector": "",
    "Job": """id state since attempts keep payload result group priority cost failures lost
        last_error progress unique tags""",
    "JobsAPI": "",
    "QueueCollector": "",
    "QueueState": "",
    "Remote": "",
    "RemoteTask": "",
    "Writer": "",
}


@dataclasses.dataclass
class Entry:
    """A class, function, method or attribute."""

    name: str
    value: object
    doc: str
    annotation: str = ""  # An attribute's type.
    twin: "Entry | None" = None  # Its asyncio form, if that has the same docstring.


def listed_names():
    return [name for page in sorted(PAGES.glob("*.md")) for name in ENTRY.findall(page.read_text())]


def entry_for(path):
    module, _, name = path.rpartition(".")
    module = pkgutil.resolve_name(module)
    value = getattr(module, name)
    if not (inspect.isclass(value) or inspect.isroutine(value)):  # A type alias.
        return Entry(name, value, _attributes(_tree(module.__name__))[name][1])
    if inspect.isclass(value):  # NamedTuples and dataclasses make up a `__doc__`.
        return Entry(name, value, ast.get_docstring(_definition(value)) or "")
    return Entry(name, value, inspect.cleandoc(value.__doc__ or ""))


def members(cls):
    """The public members of a class, its own first, with each asyncio twin beside its method."""
    found = {}
    for owner in _ancestors(cls):
        for entry in _defined_in(owner):
            if _is_public(cls, owner, entry):
                found.setdefault(entry.name, entry)
    for entry in [*found.values()]:
        twin = found.get(f"a{entry.name}")
        if twin and entry.doc and twin.doc == entry.doc:
            entry.twin = found.pop(twin.name)
    return [*found.values()]


def parameters(value):
    """What a caller passes. A record's fields are members instead."""
    if inspect.isclass(value):
        is_written = any(
            getattr(node, "name", "") == "__init__" for node in _definition(value).body
        )
        if not is_written or not _is_made_by_users(value):
            return []
        value = value.__init__
    if not inspect.isfunction(value):
        return []
    return [p for p in inspect.signature(value).parameters.values() if p.name != "self"]


def _is_made_by_users(cls):
    returned = """Backend Bus Group Handle JobFailed Limiter PartialEnqueue Permit Queue QueueFull
        Remote RemoteTask Search Task"""
    return cls.__name__ not in returned.split()


def _is_public(cls, owner, entry):
    if entry.name.startswith("_") or entry.name in INTERNAL.get(owner.__name__, "").split():
        return False
    for name in (cls.__name__, owner.__name__):
        if name in ONLY:
            return entry.name in ONLY[name].split()
    is_converter = isinstance(entry.value, classmethod) and entry.name == "of"
    return not is_converter and "style" not in [p.name for p in parameters(entry.value)]


def _ancestors(cls):
    if not typing.is_typeddict(cls):
        return [each for each in cls.__mro__ if each.__module__.startswith("echomq.")]
    namespace = vars(sys.modules[cls.__module__])  # A TypedDict forgets its bases.
    bases = [eval(ast.unparse(base), namespace) for base in _definition(cls).bases]
    return [cls, *(a for base in bases if typing.is_typeddict(base) for a in _ancestors(base))]


def _defined_in(cls):
    routines = {
        name: value
        for name, value in vars(cls).items()
        if isinstance(value, property | functools.cached_property | classmethod | staticmethod)
        or inspect.isfunction(value)
    }
    for name, (annotation, doc) in _attributes(_definition(cls)).items():
        if name not in routines:
            yield Entry(name, None, doc, annotation)
    for name, value in routines.items():
        getter = getattr(value, "fget", None)
        annotation = getter.__annotations__.get("return", "") if getter else ""
        yield Entry(name, value, inspect.cleandoc(value.__doc__ or ""), str(annotation))


def _attributes(node):
    """The type and docstring of each name that a body assigns. Python does not keep the latter."""
    found = {}
    for statement, following in itertools.pairwise([*node.body, None]):
        match statement:
            case ast.AnnAssign(target=ast.Name(name), annotation=annotation):
                found[name] = ast.unparse(annotation), _text_of(following)
            case ast.Assign(targets=[ast.Name(name)]):
                found[name] = "", _text_of(following)
    return found


def _text_of(statement):
    match statement:
        case ast.Expr(ast.Constant(str(text))):
            return inspect.cleandoc(text)
    return ""


@functools.cache
def _tree(module):
    return ast.parse(inspect.getsource(sys.modules[module]))


def _definition(cls):
    classes = (node for node in _tree(cls.__module__).body if isinstance(node, ast.ClassDef))
    return next(node for node in classes if node.name == cls.__name__)
