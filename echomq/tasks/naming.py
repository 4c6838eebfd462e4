"""Default names of tasks and classes, and finding them however their module was imported.

A short name is a file and the packages around it: `tasks.cleanup`. A full name also has the folders
with no `__init__.py` that the module was imported through: `billing.tasks.cleanup`.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from echomq.errors import InvalidInput

_modules: dict[str, str] = {}  # By real path, so that a second import gets the names of the first.


class Names(NamedTuple):
    """What a function or class may be called in a payload."""

    full: str
    short: str
    paths: tuple[str, ...] = ()  # The full name from the root, with links followed and not.

    def include(self, name: str) -> bool:
        """Whether some way of importing the same file gives this name."""
        tail = f".{name}"
        return name == self.full or (
            tail.endswith(f".{self.short}") and any(path.endswith(tail) for path in self.paths)
        )


def module_name(namespace: Mapping[str, Any]) -> str:
    """The same whether the module is imported or run as a script."""
    spec, file = namespace.get("__spec__"), namespace.get("__file__")
    return str(spec.name if spec else Path(file).stem if file else namespace.get("__name__", ""))


def names_of(item: Any) -> Names:
    """The names of a function or class."""
    if not hasattr(item, "__qualname__"):
        raise InvalidInput(f"a {type(item).__name__} has no name of its own: give the task a name=")
    imported = getattr(item, "__module__", None) or "builtins"
    module = sys.modules.get(imported)
    if not (file := getattr(module, "__file__", None)):
        return Names(f"{imported}.{item.__qualname__}", f"{imported}.{item.__qualname__}")
    imported = getattr(getattr(module, "__spec__", None), "name", imported)
    full, short, paths = _module_names(file, imported)
    own = f".{item.__qualname__}"
    return Names(full + own, short + own, tuple(path + own for path in paths))


@functools.cache
def _module_names(file: str, imported: str) -> Names:
    path, real = Path(os.path.abspath(file)), os.path.realpath(file)
    root = path.parent
    while root != root.parent and any((root / f"__init__.{s}").exists() for s in ("py", "pyc")):
        root = root.parent
    short = _dotted(path.relative_to(root)) or imported
    names = Names(short, short, (f".{_dotted(path)}", f".{_dotted(Path(real))}"))
    if imported != short and names.include(imported):
        full = imported
    else:
        full = f"{root.name}.{short}" if _has_namesake(root, path) else short
    return names._replace(full=_modules.setdefault(real, full))


def _dotted(file: Path) -> str:
    stem = file.name.partition(".")[0]
    return ".".join(file.parent.parts if stem == "__init__" else (*file.parent.parts, stem))


def _has_namesake(root: Path, file: Path) -> bool:
    """For `python mail/tasks.py`, with a `billing/tasks.py` that must not get its jobs.

    Otherwise a script's folder is no part of its name, since it may change with each release.
    """
    project = root.parent
    places = (place or "." for place in ["", *sys.path])
    if not root.name.isidentifier() or not any(_is_same(project, place) for place in places):
        return False
    twins = (folder / file.relative_to(root) for folder in project.glob("*"))
    return any(os.path.exists(twin) and not _is_same(twin, file) for twin in twins)


def _is_same(one: Path, other: Path | str) -> bool:
    return os.path.exists(one) and os.path.exists(other) and os.path.samefile(one, other)
