"""Assembling a script from its file and just the parts of `lua/lib` that it uses.

Every definition and every key costs time on each call, so a script carries no spare ones.
"""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Container
from importlib import resources
from typing import NamedTuple

_COMMENT = re.compile(r"\s*--.*")
_DEFINITION = re.compile(r"^(?:function (\w+)\(|(\w+(?:, \w+)*) = )", re.MULTILINE)
_NAME = re.compile(r"'[^'\n]*'|(?<!\w\.)\b([A-Za-z_]\w*)")
_CONSTANT = re.compile(r"[A-Z_0-9]+ = ([\de]+|'[^']*')")
_SELDOM = re.compile(r"^function (\w+)\(.*-- Seldom$", re.MULTILINE)
_KEY = re.compile(r"\bK\.(\w+)")


class Script(NamedTuple):
    source: bytes
    sha: bytes
    keys: tuple[str, ...]


@functools.cache
def _sources() -> list[str]:
    files = resources.files("echomq.lua").joinpath("lib").iterdir()
    return [file.read_text("utf-8") for file in files if file.name.endswith(".lua")]


@functools.cache
def _library() -> dict[str, str]:
    """The code that defines each name. One assignment may define several."""
    definitions = {}
    for text in (_COMMENT.sub("", source) for source in _sources()):
        starts = list(_DEFINITION.finditer(text))
        ends = [match.start() for match in starts[1:]] + [len(text)]
        for match, end in zip(starts, ends, strict=True):
            names = (match[1] or match[2]).split(", ")
            definitions.update(dict.fromkeys(names, text[match.start() : end].strip()))
    return definitions


def _used_by(code: str, seen: set[str], opaque: Container[str] = ()) -> list[str]:
    """Names of definitions, each after those that it uses, unless it is `opaque`."""
    used = []
    for name in _NAME.findall(code):
        if name in _library() and name not in seen:
            seen.add(name)
            inner = [] if name in opaque else _used_by(_library()[name], seen, opaque)
            used += [*inner, name]
    return used


def _declare(names: list[str]) -> list[str]:
    return [f"local {', '.join(names)}"] if names else []


def _define(names: list[str]) -> list[str]:
    # Of the names that one assignment defines, the last comes after all that it needs.
    return [*reversed(dict.fromkeys(_library()[name] for name in reversed(names)))]


def _with_library(body: str) -> str:
    constants = {n: m[1] for n, code in _library().items() if (m := _CONSTANT.fullmatch(code))}
    seldom = {name for source in _sources() for name in _SELDOM.findall(source)}
    seen = set(constants)
    usual = _used_by(body, seen, seldom)
    stubs = [name for name in usual if name in seldom]
    rest = _used_by("\n".join(_library()[name] for name in stubs), seen)
    lines = [*_declare(usual), *_define([name for name in usual if name not in stubs])]
    if stubs:
        lines += ["local function define_rest()", *_declare(rest), *_define(rest + stubs), "end"]
        lines += [f"function {name}(...) define_rest() return {name}(...) end" for name in stubs]
    return _NAME.sub(lambda match: constants.get(match[1], match[0]), "\n".join([*lines, body]))


@functools.cache
def script(name: str) -> Script:
    text = resources.files("echomq.lua").joinpath(f"{name}.lua").read_text("utf-8")
    shebang, body = _COMMENT.sub("", text).split("\n", 1)
    code = _with_library(body)
    keys = tuple(sorted(set(_KEY.findall(code))))
    code = _KEY.sub(lambda match: f"KEYS[{keys.index(match[1]) + 1}]", code)
    source = f"{shebang}\nlocal KEYS, ARGV = KEYS, ARGV\n{code}".encode()
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode(), keys)
