"""Planting a fault in a copy of the Lua."""

import contextlib
import shutil
from pathlib import Path
from unittest import mock

from echomq.backends.valkey import scripts

LUA = Path(__file__).parents[2] / "lua"


def plant(folder, right, wrong):
    """Replace text that occurs once in the folder's Lua, and give its file and line."""
    [file] = (file for file in folder.rglob("*.lua") if right in file.read_text())
    before, after = file.read_text().split(right)
    file.write_text(before + wrong + after)
    line = before.count("\n") + 1
    return f"lua/{file.relative_to(folder)}:{line}"


@contextlib.contextmanager
def planted(tmp_path, right, wrong):
    """Have the clients that are made meanwhile send the faulty scripts."""
    folder = shutil.copytree(LUA, tmp_path / "lua")
    place = plant(folder, right, wrong)
    linker = scripts.Linker(folder)
    scripts.script.cache_clear()
    try:
        with mock.patch.object(scripts, "linker", return_value=linker):
            yield place
    finally:
        scripts.script.cache_clear()
