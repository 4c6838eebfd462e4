"""Constants that the Lua has to have in common with the model, or with each other."""

import shutil

import pytest

from echomq.backends.valkey.scripts import Linker
from echomq.model import tuning
from tests.lua.planting import LUA


@pytest.fixture
def evaluate(server, tmp_path):
    def evaluate(uses, expressions):
        folder = shutil.copytree(LUA, tmp_path / "lua")
        (folder / "main.lua").write_text(f"#!lua\n-- Uses: {uses}\nreturn {{{expressions}}}")
        return server.call("EVAL", Linker(folder).link("main")[0], 0)

    return evaluate


def test_the_tuning_constants_are_the_models(evaluate):
    # The client sends KEPT_CAP with each command.
    names = [name for name in vars(tuning) if name.isupper() and name not in ("SECOND", "KEPT_CAP")]
    values = dict(zip(names, evaluate("tuning", ", ".join(names)), strict=True))
    assert values == {name: getattr(tuning, name) for name in names}


def test_the_parts_of_the_row_layout_agree(evaluate):
    parts = "HEAD, LEASE_HEAD, HEAD_SIZE, LEASE_HEAD_SIZE"
    head, lease, *sizes = evaluate("rows", f"{parts}, struct.size(HEAD), struct.size(LEASE_HEAD)")
    assert head.startswith(lease)
    assert sizes[:2] == sizes[2:]
