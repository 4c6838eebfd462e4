"""A pytest plugin that reports the blocks of Lua that the tests do not reach: `make lua-coverage`.

A block is the body of a function, a loop or a branch. Each script notes the blocks that it enters,
and writes them to the server's log as it ends, which even a read-only script may do. Scripts that
a test's child processes send are not counted.
"""

import itertools
import re
from collections import defaultdict
from pathlib import Path

import pytest

from echomq.backends.valkey import scripts
from tools.servers import Server

DIFFERENTIAL_TEST = "test_machine.py"
LUA = Path(__file__).parents[1] / "lua"

_BLOCK_START = re.compile(r"\b(?:then|else|do|repeat)\b|\bfunction\b[^)]*\)")
_LOGGED = re.compile(r"lua-coverage (\w+) ([\d ]+)$", re.MULTILINE)
# The notes go in KEYS, so that no function needs another upvalue. The line numbers stay the same.
_WRAPPER = """{shebang}
local function run() {code}
end
local reply, entered = run(), {{}}
for key in pairs(KEYS) do if key < 0 then entered[#entered + 1] = -key end end
redis.log(redis.LOG_WARNING, 'lua-coverage {suite} ' .. table.concat(entered, ' '))
return reply"""

Block = tuple[str, int]  # A file and line, and which of the blocks that start there.


class CoverageLinker(scripts.Linker):
    """Links scripts that log the numbers of the blocks that they enter, under `suite`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.suite = "contract"
        self.numbers: dict[Block, int] = {}
        for file in sorted(folder.glob("*.lua")):
            self.link(file.stem)  # So that every process gives a block the same number.

    def link(self, name: str) -> tuple[str, tuple[str, ...], list[str]]:
        source, keys, origins = super().link(name)
        # Masking keeps each character in place, as a linked script has no comments.
        masked, text, start = scripts.mask(source), [], 0
        on_line: dict[int, itertools.count[int]] = defaultdict(itertools.count)
        for match in _BLOCK_START.finditer(masked):
            line = masked.count("\n", 0, match.end())
            if origins[line]:
                block = (origins[line], next(on_line[line]))
                number = self.numbers.setdefault(block, len(self.numbers) + 1)
                text += [source[start : match.end()], f" KEYS[-{number}] = true;"]
                start = match.end()
        shebang, code = "".join([*text, source[start:]]).split("\n", 1)
        source = _WRAPPER.format(shebang=shebang, code=code, suite=self.suite)
        return source, keys, origins + [""] * _WRAPPER.count("\n")


def entered_in(log: str) -> set[tuple[str, int]]:
    """The suites and the numbers of the blocks that a server's log names."""
    return {(suite, int(n)) for suite, line in set(_LOGGED.findall(log)) for n in line.split()}


class Report:
    def __init__(self) -> None:
        self.linker = CoverageLinker(LUA)
        self.entered: set[tuple[str, int]] = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self):
        close = Server.close

        def read_log_and_close(server):
            if server.folder.exists():
                self.entered |= entered_in(server.log())
            close(server)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(scripts, "linker", lambda: self.linker)
            patch.setattr(Server, "close", read_log_and_close)
            scripts.script.cache_clear()
            return (yield)

    def pytest_runtest_setup(self, item):
        suite = "differential" if item.path.name == DIFFERENTIAL_TEST else "contract"
        if suite != self.linker.suite:
            self.linker.suite = suite
            scripts.script.cache_clear()

    def pytest_sessionfinish(self, session):
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput["lua_coverage"] = list(self.entered)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        self.entered.update(getattr(node, "workeroutput", {}).get("lua_coverage", ()))

    def pytest_terminal_summary(self, terminalreporter):
        blocks = self.linker.numbers
        by_any = {number for _, number in self.entered}
        alone = {number for suite, number in self.entered if suite == "differential"}
        for title, shown in (
            ("Lua that only the contract suite reaches", by_any - alone),
            ("Lua that no test reaches", set(blocks.values()) - by_any),
        ):
            terminalreporter.section(title)
            places = {place for (place, _), number in blocks.items() if number in shown}
            for file, line in sorted((p.split(":")[0], int(p.split(":")[1])) for p in places):
                text = (LUA.parent / file).read_text().split("\n")[line - 1]
                terminalreporter.line(f"{file}:{line}: {text.strip()}")
        terminalreporter.section("Lua coverage")
        for who, reached in (("All tests", by_any), ("The differential test alone", alone)):
            share = len(reached) / len(blocks)
            terminalreporter.line(f"{who}: {len(reached)} of {len(blocks)} blocks, {share:.1%}")


def pytest_configure(config):
    config.pluginmanager.register(Report())
