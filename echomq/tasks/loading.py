"""Finding the app that `MODULE:APP` names."""

from __future__ import annotations

import importlib
import os
import sys

from echomq.errors import InvalidInput
from echomq.tasks.app import App
from echomq.wording import suggest


def load_app(path: str) -> App:
    """Import it, looking in the current folder first."""
    name, _, attribute = path.partition(":")
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise InvalidInput(f"{path!r} is not MODULE:APP; for `app` in tasks.py, give tasks:app")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module is there, and one of its own imports failed.
        raise InvalidInput(f"there is no module {name!r} in this folder or on the path") from None
    app = getattr(module, attribute or "app", None)
    if not isinstance(app, App):
        apps = [f"{name}:{key}" for key, value in vars(module).items() if isinstance(value, App)]
        hint = suggest(apps) or "; it defines none"
        raise InvalidInput(f"{name}:{attribute or 'app'} is not an echomq.App{hint}")
    return app
