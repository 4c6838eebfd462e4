"""Telling another version of an app from another app.

Paths and module names cannot tell: two services may both be `tasks:app`, and two versions of one
may be in different folders. But versions of one app share tasks. In doubt they count as two apps,
because an app deletes nothing of another's.
"""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Mapping, Sequence
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgpack

if TYPE_CHECKING:
    from echomq.tasks.app import App
    from echomq.tasks.task import Task

MAX_TASKS = 256  # An app with more is known by a sample of them.


class Origin(IntEnum):
    """Where a task's function is. Two services are likelier to share one of a lower origin."""

    INSTALLED = 0
    PROJECT = 1
    APP = 2  # In a module that makes or imports the app, which a library cannot do.


def short_hash(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=5).hexdigest()


def module_name(namespace: Mapping[str, Any]) -> str:
    """The same whether the module is imported or run as a script."""
    spec, file = namespace.get("__spec__"), namespace.get("__file__")
    return str(spec.name if spec else Path(file).stem if file else namespace.get("__name__", ""))


def module_of(task: Task[Any, Any, Any]) -> str:
    return getattr(task.function, "__module__", None) or ""


class Identity(NamedTuple):
    """What a queue remembers of an app, to know its later versions by."""

    name: str | None
    module: str  # Where the `App` was made.
    sources: Sequence[tuple[str, int, Sequence[str]]]  # A module, its origin, its tasks' hashes.

    @classmethod
    def of(cls, app: App) -> Identity:
        hashes: dict[str, list[str]] = {}
        for name in sorted(app.tasks, key=short_hash)[:MAX_TASKS]:
            hashes.setdefault(module_of(app.tasks[name]), []).append(short_hash(name))
        sources = [
            (*describe_module(app, module), tasks) for module, tasks in sorted(hashes.items())
        ]
        return cls(app.name, app.module, sources)

    @classmethod
    def unpack(cls, packed: bytes) -> Identity:
        return cls(*msgpack.unpackb(packed)[:3])

    def pack(self) -> bytes:
        return bytes(msgpack.packb(self))

    def tasks(self, origin: Origin = Origin.INSTALLED) -> set[str]:
        """The hashes of those of that origin or a higher one."""
        return {task for _, found, tasks in self.sources if found >= origin for task in tasks}

    def likeness(self, known: Identity) -> float:
        """From 0 to 1. It is 0 unless this process runs a version of the `known` app."""
        same_module = self.module == known.module
        if same_module and self._leaves_out_part_of(known):
            return 0
        for origin in reversed(Origin):
            mine, theirs = self.tasks(origin), known.tasks(origin)
            if mine and theirs:
                shared, (fewer, more) = len(mine & theirs), sorted((len(mine), len(theirs)))
                needed = fewer if same_module else 1 + (fewer if origin is Origin.APP else more)
                return shared / len(mine | theirs) if 2 * shared >= needed else 0
        return float(same_module and not self.sources and not known.sources)

    def _leaves_out_part_of(self, known: Identity) -> bool:
        """A task module that is here, but is not imported, was not deleted by a deploy."""
        mine = self.tasks()
        return any(
            module != self.module
            and module not in sys.modules
            and mine.isdisjoint(tasks)
            and any(Path(root, module.replace(".", "/") + ".py").is_file() for root in sys.path)
            for module, _, tasks in known.sources
        )


def describe_module(app: App, module: str) -> tuple[str, int]:
    """The name and origin of a module that has tasks."""
    namespace = dict(getattr(sys.modules.get(module), "__dict__", {"__name__": module}))
    name = module_name(namespace)
    has_app = name == app.module or any(value is app for value in namespace.values())
    # Django's tasks never import the app, which the backend makes.
    if has_app and not app.module.startswith("echomq."):
        return name, Origin.APP
    folders = Path(namespace.get("__file__") or "").parts
    is_installed = "site-packages" in folders or "dist-packages" in folders
    return name, Origin.INSTALLED if is_installed else Origin.PROJECT
