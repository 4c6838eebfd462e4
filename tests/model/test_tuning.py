import re
from importlib.resources import files

from echomq.model import tuning


def test_the_lua_has_the_models_tuning_constants():
    source = (files("echomq.lua") / "lib" / "tuning.lua").read_text()
    in_lua = {name: float(value) for name, value in re.findall(r"(?m)^(\w+) = (\S+)", source)}
    in_model = {name: value for name, value in vars(tuning).items() if name.isupper()}
    # One is a unit, and the client sends the other with each command.
    del in_model["SECOND"], in_model["KEPT_CAP"]
    assert in_lua == in_model
