"""Each command of the model has one entry in the table, and one script."""

import importlib
import inspect
import pkgutil
from importlib import resources

from echomq import model
from echomq.backends.valkey.commands import COMMANDS
from echomq.backends.valkey.scripts import script
from tests.wire.programs import run_python


def test_every_command_of_the_model_has_an_entry():
    names = [module.name for module in pkgutil.walk_packages(model.__path__, "echomq.model.")]
    classes = {
        value
        for name in names
        for _, value in inspect.getmembers(importlib.import_module(name), inspect.isclass)
    }
    assert {kind for kind in classes if hasattr(kind, "apply")} - {model.Command} == {*COMMANDS}


def test_every_entry_has_a_script_of_its_own_that_agrees_on_whether_it_writes():
    assert len({entry.script for entry in COMMANDS.values()}) == len(COMMANDS)
    for entry in COMMANDS.values():
        assert resources.files("echomq.lua").joinpath(f"{entry.script}.lua").is_file()
        shebang = script(entry.script).source.partition(b"\n")[0]
        assert (b"no-writes" in shebang) == entry.reads_only, entry.script


def test_the_memory_backend_imports_no_client_library():
    code = """
        import sys, echomq
        echomq.connect("memory://").queue().enqueue(b"")
        assert not {"redis", "hiredis"} & sys.modules.keys()
    """
    run_python(code, "memory://")
