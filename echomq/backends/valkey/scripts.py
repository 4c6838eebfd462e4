"""The linker: it builds a script from its file and the definitions of `lua/lib` that it uses.

Every definition and every key costs time on each call, so a script carries no spare ones.
docs/development.md has the rules for the Lua files.
"""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Container, Iterable
from importlib import resources
from importlib.resources.abc import Traversable
from itertools import zip_longest
from typing import NamedTuple

_MAX_LOCALS, _MAX_UPVALUES = 200, 60  # Lua's limits for one function.
_BUILT_IN = re.compile(
    "and|break|do|else|elseif|end|false|for|function|if|in|local|nil|not|or|repeat|return|then|"
    "true|until|while|error|ipairs|math|next|pairs|pcall|select|string|table|tonumber|tostring|"
    "type|unpack|bit|cjson|cmsgpack|redis|struct|ARGV|K"
)
_STRING_OR_COMMENT = re.compile(r"""(?s)(?:--)?\[(=*)\[.*?]\1]|--[^\n]*|(['"])(?:\\.|.)*?\2""")
_NESTING = re.compile(r"({|\b(?:function|do|if)\b)|(}|\bend\b)|\b(\w+)(?= *=[^=])")
_TOP_LEVEL = re.compile(r"(?am)^\w.*(?:\n(?:end\b.*|[^\w\n].*)?$)*")
_DEFINITION = re.compile(r"function (\w+)\(|(\w+(?:, \w+)*) = ")
_CONSTANT = re.compile(r"[A-Z_0-9]+ = ([\de]+|[\udc00-\udc7f]+|K\.\w+)")
_INLINE = re.compile(r"function \w+\((.*)\)\s+return (.*)\s+end")
_LOCALS = re.compile(r"\b(?:(?:local|for) (?!function\b)|function\b ?)(\w*\(?\w*(?:,\s*\w+)*)")
_NAME = re.compile(r"\b(?<!:)(?<![^.]\.)[A-Za-z_]\w*")  # Not a field or a method.
_PLAIN_CALL = re.compile(rf"({_NAME.pattern})\(([\w.[\]]+(?:, [\w.[\]]+)*)\)")
_KEY = re.compile(r"\bK\.(\w+)")
# Masked text is moved to surrogates, which no file holds and no pattern takes for code.
_MASK = {code: code + 0xDC00 for code in range(128) if code != ord("\n")}
_UNMASK = {masked: code for code, masked in _MASK.items()}

_source_maps: dict[str, list[str]] = {}  # By SHA-1.


class LinkError(Exception):
    """A Lua file breaks one of the linker's rules."""


class Script(NamedTuple):
    source: bytes
    sha: bytes
    keys: tuple[str, ...]


class _Chunk(NamedTuple):
    code: str
    file: str = ""  # Empty for the linker's own code.
    line: int = 1
    mark: str = ""  # The comment at the end of its first line.


def mask(text: str) -> str:
    """Drop comments, and mask strings and the keys of table constructors. No line moves."""
    nesting = [""]

    def mask_string(match: re.Match[str]) -> str:
        is_comment = match[0].startswith("--")
        return " " + "\n" * match[0].count("\n") if is_comment else match[0].translate(_MASK)

    def mask_key(match: re.Match[str]) -> str:
        if match[1]:
            nesting.append(match[1])
        elif match[2]:
            del nesting[-1:]
        return match[0].translate(_MASK) if match[3] and nesting[-1:] == ["{"] else match[0]

    return _NESTING.sub(mask_key, _STRING_OR_COMMENT.sub(mask_string, text))


def _locals_of(code: str) -> set[str]:
    return set(_NAME.findall(" ".join(_LOCALS.findall(code))))


def _as_fields(code: str, names: Container[str]) -> str:
    return _NAME.sub(lambda name: f"spilled.{name[0]}" if name[0] in names else name[0], code)


def _check_limit(where: str, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise LinkError(f"{where} needs {count} {what}, and Lua allows {limit}")


class Linker:
    """The scripts of one folder. It raises `LinkError` for a file that breaks a rule."""

    def __init__(self, folder: Traversable) -> None:
        self._folder = folder
        self._library: dict[str, _Chunk] = {}
        self._inlined = functools.cache(self._inline)
        files = [f"lib/{f.name}" for f in folder.joinpath("lib").iterdir()]
        texts = {f: folder.joinpath(f).read_text("utf-8") for f in files if f.endswith(".lua")}
        chunks = {file: self._define(file, text) for file, text in texts.items()}
        for file, text in texts.items():
            self._check(file, text, chunks[file])

    def _define(self, file: str, text: str) -> list[_Chunk]:
        code, lines, chunks = mask(text), text.split("\n"), []
        for match in _TOP_LEVEL.finditer(code):
            line = code.count("\n", 0, match.start()) + 1
            chunks.append(_Chunk(match[0].rstrip(), file, line, lines[line - 1].split("-- ")[-1]))
            if not (head := _DEFINITION.match(match[0])):
                raise LinkError(f"{file}:{line} is not a function or an assignment")
            for name in (head[1] or head[2]).split(", "):
                if (first := self._library.setdefault(name, chunks[-1])) is not chunks[-1]:
                    raise LinkError(f"{file}:{line} defines {name}, as {first.file} does")
        return chunks

    def _check(self, file: str, text: str, chunks: list[_Chunk]) -> None:
        header = " ".join(re.findall(r"(?m)^-- Uses: (.*)", text))
        listed, used = {f"lib/{name}.lua" for name in _NAME.findall(header)}, set()
        for chunk in chunks:
            where, own = f"{file}:{chunk.line}", _locals_of(chunk.code)
            outer = _locals_of(" ".join(re.findall(r"(?m)^local [^(\n]*", chunk.code)))
            upvalues = len(outer) + 2  # With KEYS and ARGV.
            for name in dict.fromkeys(_NAME.findall(chunk.code)):
                if (found := self._library.get(name, chunk)) is chunk:
                    if not (name in own or name in self._library or _BUILT_IN.fullmatch(name)):
                        raise LinkError(f"{where} uses {name}, which nothing defines")
                elif name in own:
                    raise LinkError(f"{where} has a local {name}, which {found.file} defines")
                elif found.file not in {file, *listed}:
                    raise LinkError(f"{where} uses {name}: add {found.file} to its `Uses:` line")
                else:
                    used.add(found.file)
                    upvalues += not _CONSTANT.fullmatch(found.code)
            _check_limit(where, upvalues, _MAX_UPVALUES, "upvalues")
        if unused := listed - used:
            raise LinkError(f"{file} uses nothing of {min(unused)}: remove it from `Uses:`")

    def _inline(self, code: str) -> str:
        """Put constants and the calls of inline functions in place."""

        def call(match: re.Match[str]) -> str:
            chunk = self._library.get(match[1])
            if not (chunk and chunk.mark == "Inline" and (parts := _INLINE.fullmatch(chunk.code))):
                return match[0]
            values = dict(zip_longest(parts[1].split(", "), match[2].split(", "), fillvalue="nil"))
            return f"({_NAME.sub(lambda name: values.get(name[0], name[0]), parts[2])})"

        def constant(match: re.Match[str]) -> str:
            value = (chunk := self._library.get(match[0])) and _CONSTANT.fullmatch(chunk.code)
            return value[1] if value else match[0]

        # A definition's own head is no call.
        start = head.end() if (head := _DEFINITION.match(code)) else 0
        return code[:start] + _NAME.sub(constant, _PLAIN_CALL.sub(call, code[start:]))

    def _used_by(self, code: str, seen: set[str], opaque: Container[str] = ()) -> list[str]:
        """Names of definitions, each after those that it uses, unless it is `opaque`."""
        used = []
        for name in _NAME.findall(self._inlined(code)):
            if name in self._library and name not in seen:
                seen.add(name)
                inner = "" if name in opaque else self._library[name].code
                used += [*self._used_by(inner, seen, opaque), name]
        return used

    def _declare(self, names: list[str], defined: Iterable[str]) -> list[_Chunk]:
        # Of the names that one assignment defines, the last comes after all that it needs.
        chunks = dict.fromkeys(self._library[name] for name in reversed([*defined]))
        return [_Chunk(f"local {', '.join(names)}" if names else ""), *reversed(chunks)]

    def link(self, name: str) -> tuple[str, tuple[str, ...], list[str]]:
        """A script's source, the names of its keys, and the file and line of each of its lines.

        The name `first+second` gives one script of two files, with the flags of the first.
        """
        shebang, bodies = "", []
        for file in (f"{part}.lua" for part in name.split("+")):
            text = self._folder.joinpath(file).read_text("utf-8")
            first_line, rest = text.split("\n", 1)
            shebang = shebang or first_line
            bodies.append(_Chunk(mask(rest).rstrip(), file, 2))
            self._check(file, text, bodies[-1:])
        main = "\n".join(body.code for body in bodies)
        lazy = {name for name, chunk in self._library.items() if chunk.mark == "Lazy"}
        eager = self._used_by(main, seen := set[str](), lazy)
        _check_limit(file, len(eager) + len(_locals_of(main)) + 3, _MAX_LOCALS, "locals")
        chunks = [_Chunk("local KEYS, ARGV = KEYS, ARGV")]
        chunks += self._declare(eager, (name for name in eager if name not in lazy))
        if stubs := [name for name in eager if name in lazy]:
            later = self._used_by("\n".join(self._library[name].code for name in stubs), seen)
            inner = self._declare(later, later + stubs)
            outer = {*eager} & {*_NAME.findall(" ".join(self._inlined(c.code) for c in inner))}
            # Past Lua's limit, functions that never change are copied in, through one upvalue.
            fixed = sorted(n for n in outer - lazy if self._library[n].code.startswith("function"))
            copied = fixed[: _MAX_UPVALUES // 2] if len(outer) + 2 > _MAX_UPVALUES else []
            where, upvalues = f"the lazy part of {file}", len(outer) - len(copied[1:]) + 2
            # Past its limit on locals, the last functions are the fields of one table.
            own = [n for n in later if self._library[n].code.startswith("function")]
            excess = len(later) + len(copied) - _MAX_LOCALS
            if spilled := {*own[-excess - 1 :]} if excess > 0 else set():
                later = ["spilled", *(name for name in later if name not in spilled)]
                inner = [_Chunk(f"local {', '.join(later)} = {{}}"), *inner[1:]]
                inner = [c._replace(code=_as_fields(self._inlined(c.code), spilled)) for c in inner]
            _check_limit(where, len(later) + len(copied), _MAX_LOCALS, "locals")
            _check_limit(where, upvalues, _MAX_UPVALUES, "upvalues")
            if names := ", ".join(copied):
                chunks.append(_Chunk(f"local function copied_in() return {names} end"))
                inner.insert(0, _Chunk(f"local {names} = copied_in()"))
            chunks += [_Chunk("local function define_lazy()"), *inner, _Chunk("end")]
            stub = "function {0}(...) define_lazy() return {0}(...) end"
            chunks += [_Chunk(stub.format(name)) for name in stubs]
        lines, origins = [shebang], [""]
        for chunk in (*chunks, *bodies):
            for number, line in enumerate(self._inlined(chunk.code).split("\n"), chunk.line):
                lines.append(line.rstrip())
                origins.append(chunk.file and f"lua/{chunk.file}:{number}")
        code = "\n".join(lines)
        keys = tuple(sorted(set(_KEY.findall(code))))
        code = _KEY.sub(lambda match: f"KEYS[{keys.index(match[1]) + 1}]", code)
        return code.translate(_UNMASK), keys, origins


@functools.cache
def linker() -> Linker:
    return Linker(resources.files("echomq.lua"))


@functools.cache
def script(name: str) -> Script:
    """The script that `lua/NAME.lua` makes, as it is sent."""
    source, keys, origins = linker().link(name)
    sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
    _source_maps[sha] = origins
    return Script(source.encode(), sha.encode(), keys)


def with_source_lines(error: str) -> str:
    """A server's error, with the file and line in place of each line number of a script."""
    sha = re.search(r"script: (\w{40})", error)
    if not (origins := sha and _source_maps.get(sha[1])):
        return error
    return re.sub(r"@?user_script:(\d+)", lambda at: origins[int(at[1]) - 1] or at[0], error)
