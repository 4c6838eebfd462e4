"""The linker, on small folders of Lua that a real server then runs."""

import io
import re
import shutil

import msgpack
import pytest

import echomq
from echomq import model
from echomq.backends.valkey.scripts import Linker, LinkError
from tests.lua.planting import LUA, planted
from tools.lua_coverage import CoverageLinker, entered_in
from tools.servers import Server


@pytest.fixture
def write(tmp_path):
    """`write(body, uses, **lib)` makes a folder with the script `main` and those lib files."""

    def write(body, uses="a", **lib):
        (tmp_path / "lib").mkdir(exist_ok=True)
        for name, text in lib.items():
            (tmp_path / f"lib/{name}.lua").write_text(text)
        (tmp_path / "main.lua").write_text(f"#!lua\n-- Uses: {uses}\n{body}\n")
        return tmp_path

    return write


@pytest.fixture
def link(write):
    return lambda *args, **lib: Linker(write(*args, **lib)).link("main")[0]


@pytest.mark.parametrize(
    ("literal", "text"),
    [
        ("'a -- b'", "a -- b"),
        ('"BATCH too big"', "BATCH too big"),
        (r"'it\'s BATCH -- K.rows'", "it's BATCH -- K.rows"),
        (r'"\\" .. BATCH .. "\""', '\\256"'),
        ("\"it's\" .. BATCH .. 'é\"'", "it's256é\""),
        (
            "[[BATCH -- x \n\nfunction f(\néa = 'K.rows]]",
            "BATCH -- x \n\nfunction f(\néa = 'K.rows",
        ),
        ("[==[ ]] BATCH ]=] ]==]", " ]] BATCH ]=] "),
        ("'--[[' .. BATCH .. ']]'", "--[[256]]"),
        ("--[[ it's\nBATCH = 1 ]] 'x' --[=[ ]] unknown ]=] .. BATCH -- it's unknown", "x256"),
    ],
)
def test_strings_and_comments_are_not_taken_for_code(server, link, literal, text):
    lib = f"BATCH = 256\nTEXT = {literal}\nfunction get()\n  return {literal}\nend\n"
    source = link(f"return {{TEXT, get(), {literal}\n}}", a=lib)
    assert server.call("EVAL", source, 0) == [text.encode()] * 3


def test_fields_methods_and_table_keys_are_not_taken_for_definitions(server, link):
    body = """local t = {SIZE = SIZE, upper = 1, set = function() count = SIZE end}
t.set()
return {t['SIZE'], t.SIZE, ('x'):upper()..SIZE, count}"""
    source = link(body, a="SIZE = 7\ncount = 0", b="upper = error('not wanted')")
    assert server.call("EVAL", source, 0) == [7, 7, b"X7", 7]


def test_a_script_has_only_the_definitions_and_keys_that_it_uses(write):
    lib = "SIZE = 7\nNEW = K.old\nfunction used() return K.b, NEW, SIZE end\nspare = K.c"
    source, keys, _ = Linker(write("return used()", a=lib)).link("main")
    assert keys == ("b", "old")
    assert "return KEYS[1], KEYS[2], 7" in source
    assert not re.search("spare|SIZE|NEW", source)


def test_a_lazy_function_and_what_only_it_uses_are_defined_once_at_the_first_call(server, link):
    lib = """log = {}
function note(text) log[#log + 1] = text end
costly = note('defined')
function rare(text)  -- Lazy
  note(costly or text)
end"""
    source = link("note('start') rare('one') rare('two') return log", a=lib)
    assert server.call("EVAL", source, 0) == [b"start", b"defined", b"one", b"two"]


def test_an_inline_function_is_called_only_if_an_argument_needs_working_out(server, link):
    lib = "TEN = 10\nfunction scaled(a, b)  -- Inline\n  return a * TEN + b\nend"
    inlined = link("local b, t = 1, {2} return scaled(b, t[1]) * 2", a=lib)
    assert "scaled" not in inlined
    assert server.call("EVAL", inlined, 0) == 24
    assert server.call("EVAL", link("return scaled(1 + 1, 2)", a=lib), 0) == 22


def test_the_fast_paths_make_no_call_for_the_fence(linker):
    assert "holds_lease" in (LUA / "lib/leases.lua").read_text()
    assert "holds_lease" not in linker.link("exchange")[0]


def variables(count):
    return "".join(f"v{n} = {{}}\n" for n in range(count))


def table_of(first, last):
    return "{" + ", ".join(f"v{n}" for n in range(first, last)) + "}"


def functions(count, mark=""):
    """Variables, and `all`, which reaches them through functions that use 30 each."""
    parts = {f"f{n}": table_of(n, n + 30) for n in range(0, count, 30)}
    text = "".join(f"function {name}() return {table} end\n" for name, table in parts.items())
    return f"{variables(count)}{text}function all(){mark}\n  return {', '.join(parts)}\nend\n"


REFUSALS = {
    "lib/[ab].lua:1 defines x, as lib/[ab].lua does": ("return x", {"a": "x = 1", "b": "x = 2"}),
    "lib/a.lua:3 defines x, as lib/a.lua does": ("return x", {"a": "x = 1\n\ny, x = 2, 3"}),
    "lib/a.lua:2 is not a function or an": ("return x", {"a": "x = 1\nlocal y = 2"}),
    "main.lua:2 uses y, which nothing defines": ("return x + y", {"a": "x = 1"}),
    "lib/a.lua:2 uses z, which nothing": ("return x", {"a": "x = 1\nfunction f() z = 1 end"}),
    "main.lua:2 uses y: add lib/b.lua to": ("return x + y", {"a": "x = 1", "b": "y = 2"}),
    "lib/a.lua:1 uses Y: add lib/b.lua to": ("return x", {"a": "x = {Y}", "b": "Y = 2"}),
    "main.lua uses nothing of lib/a.lua": ("return 'x'  -- x", {"a": "x = 1"}),
    "lib/a.lua uses nothing of lib/typo.lua": ("return x", {"a": "-- Uses: typo\nx = 1"}),
    "main.lua:2 has a local X, which lib/a.lua": ("for _, X in next, {} do end", {"a": "X = 1"}),
    r"lib/a.lua:62 needs 6\d upvalues, and Lua allows 60": (
        "return f()",
        {"a": f"{variables(61)}function f() return {table_of(0, 61)} end"},
    ),
    r"^main.lua needs 2\d\d locals, and Lua allows 200": ("return all()", {"a": functions(210)}),
    r"lazy part of main.lua needs 2\d\d locals": ("all()", {"a": functions(210, "  -- Lazy")}),
    r"lazy part of main.lua needs \d+ upvalues": (
        "all() again()",
        {"a": f"{functions(60)}function again()  -- Lazy\n  return {table_of(0, 30)}, last\nend\n"
         f"last = {table_of(30, 60)}"},
    ),
}  # fmt: skip


@pytest.mark.parametrize("message", REFUSALS)
def test_a_file_that_breaks_a_rule_is_refused_by_name(link, message):
    body, lib = REFUSALS[message]
    with pytest.raises(LinkError, match=message):
        link(body, **lib)


def test_the_lazy_part_may_use_more_functions_than_lua_has_upvalues(server, link):
    text = "".join(f"function f{n}() return {n} end\n" for n in range(80))
    for name, first in (("low", 0), ("high", 40)):
        calls = " + ".join(f"f{n}()" for n in range(first, first + 40))
        text += f"function {name}() return {calls} end\n"
        text += f"function lazy_{name}()  -- Lazy\n  return {calls}\nend\n"
    script = link("return {low() + high(), lazy_low() + lazy_high()}", a=text)
    assert server.call("EVAL", script, 0) == [sum(range(80))] * 2


@pytest.mark.parametrize("count", [197, 198, 199, 200, 260])
def test_the_lazy_part_may_have_more_functions_than_lua_has_locals(server, link, count):
    text = "calls = 0\nfunction f0() return {} end\n"
    for n in range(1, count):  # Each name is also a key, a field and a string.
        body = f"local t = {{f{n} = f{n - 1}()}} t.f{n}[{n}] = 'f{n}' return t.f{n}"
        text += f"function f{n}() calls = calls + 1 {body} end\n"
    text += f"function all()  -- Lazy\n  return {{f{count - 1}(), calls}}\nend\n"
    script = link("all() return all()", a=text)
    names = [f"f{n}".encode() for n in range(1, count)]
    assert server.call("EVAL", script, 0) == [names, 2 * (count - 1)]
    assert ("spilled" in script) == (count + 1 > 200)


def test_a_script_just_under_the_limits_runs(server, link):
    assert server.call("EVAL", link("return #all()()", a=functions(180)), 0) == 30


@pytest.mark.parametrize("name", sorted(file.stem for file in LUA.glob("*.lua")))
def test_each_line_of_a_script_maps_to_a_source_line_with_the_same_start(name, linker):
    source, _, origins = linker.link(name)
    for line, origin in zip(source.split("\n"), origins, strict=True):
        if origin and (start := re.match(r" *[a-z]+ ", line)):
            file, number = origin.split(":")
            assert (LUA.parent / file).read_text().split("\n")[int(number) - 1].startswith(start[0])


@pytest.fixture(scope="module")
def linker():
    return Linker(LUA)


@pytest.mark.parametrize("flavor", ["valkey", "redis"])
@pytest.mark.parametrize(
    ("right", "fault"),
    [
        ("local last_x, ", "local _ = {} + 1"),  # In a fast path.
        ("local function end_lease(", "error('planted')"),  # In a lazy function.
        ("local refused = settle(", "call('HGET', K.meta)"),  # A command, in the script's own file.
    ],
)
def test_a_script_that_fails_names_its_file_and_line(monkeypatch, tmp_path, flavor, right, fault):
    monkeypatch.setenv("ECHOMQ_TEST_SERVER", flavor)
    with (
        Server() as server,
        planted(tmp_path, right, f"{fault} {right}") as place,
        echomq.connect(server.url) as bus,
        pytest.raises(echomq.OutcomeUnknown) as caught,
    ):
        bus.backend.run("jobs", model.Exchange([("JOB00000000000", 1, b"")]))
    assert re.search(rf"{place}\b", str(caught.value))
    assert "user_script" not in str(caught.value)


def test_a_command_may_have_any_number_of_fields(server, tmp_path):
    folder = shutil.copytree(LUA, tmp_path / "lua")
    (folder / "echo.lua").write_text("#!lua\n-- Uses: request\nreturn cmsgpack.pack(fields())")
    source, keys, _ = Linker(folder).link("echo")
    for fields in ([*range(40)], [1, *[None] * 30, 2], [None, 1, None, None, 2, None, 3]):
        request = msgpack.packb(["channel", 0, *fields])
        reply = server.call("EVAL", source, len(keys), *keys, "", "", "", request)
        assert list(msgpack.Unpacker(io.BytesIO(reply)))[: len(fields)] == fields


def test_coverage_tells_the_blocks_that_ran_from_those_that_did_not(own_server, write):
    lib = "function sign(n)\n  if n > 0 then return 'then' else return 'else do' end\nend"
    linker = CoverageLinker(write("return sign(1)", a=lib))
    assert own_server.call("EVAL", linker.link("main")[0], 0) == b"then"
    entered = {number for _, number in entered_in(own_server.log())}
    assert {block: number in entered for block, number in linker.numbers.items()} == {
        ("lua/lib/a.lua:1", 0): True,
        ("lua/lib/a.lua:2", 0): True,
        ("lua/lib/a.lua:2", 1): False,
    }
