"""An error's kind: its text with placeholders for the parts that differ from job to job.

Whatever tells one bug from another stays: status and error codes, and names from the program, such
as a missing key, attribute, column or constraint.
"""

from __future__ import annotations

import functools
import re

from echomq.wording import escaped

_LONGEST = 500  # The rest of a longer text rarely tells two errors apart, and costs time.

_ID = r"""
      \bJOB[0-9A-Za-z]{11}\b
    | \b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b
    | \b0x[0-9a-fA-F]+\b
    | (?<![0-9A-Za-z])(?!\d+\b)(?=[a-f]*\d)[0-9a-f]{8,}\b
"""
_NUMBER = r"\d+(?:[.,]\d+)*"
_NAME = r"[A-Za-z_][\w.-]{0,80}"

_CODE = re.compile(
    r"""  (?: \b(?:https?(?:/[\d.]+)?|status|statuscode|response|got|received|gave|said
                   |(?:returned|responded|answered|replied)(?:\ with)?|failed\ with
                   |server\ error|client\ error|error\ occurred) | exception
            | (?<!key)(?<!value)(?<!lookup)(?<!index)(?<!assertion)error )
          [ :=(\['"]{0,4} [1-5]\d\d (?!\w|[.,-]\d|\ (?:bytes|rows|items|ms|seconds)\b)
        | (?: (?:\b|_)(?:code|errno|winerror|sqlstate|signal|exit\ status|status)
            | (?<!\w)error(?=\ ) | error:\ \((?=\d+,) )
          [ :=(\['"]{0,4} -?\d{1,5}(?:[A-Z]\w{1,3})? (?!\w|[.,-]\d)
        | (?-i: (?<![\w.,-]) [1-5]\d\d (?=,?\ (?:Client|Server|Bad|Not|Internal|Service|Gateway|Too
                |Unauthorized|Forbidden|Conflict|Unprocessable|message=)) | \b(?:ORA|PLS)-\d{5}\b )
    """,
    re.VERBOSE | re.IGNORECASE,
)
# What comes before or after a quoted name of the program's own.
_BEFORE_NAME = re.compile(
    r"""(?:KeyError:|Error\(|\b(?:attribute|named?|module|from|arguments?|column|relation|table
        |constraint|index|field|type|class|function|method|parameter|variable|setting|task
        |for\ key|for(?=\ $)(?<=\)\ for)|instances\ of|'\ and)(?:\(s\))?:?)\ ?$""",
    re.VERBOSE | re.IGNORECASE,
)
_BEFORE_CODE = re.compile(r"""(?i)(?:\b|_)(?:code|error|reason|status)['"]?[:=] ?$""")
_BEFORE_MESSAGE = re.compile(
    r"""(?ix) (?: \(-?\d+,\ | (?:error|exception)\(
              | \b(?:message|msg|details?|error|reason)['"]?\ ?[:=]\ ? )$"""
)
_AFTER_NAME = re.compile(r" (?:object|codec|is a required|and '(?:int|str|float|NoneType))")
_TYPE = re.compile(r"NoneType|int|str|float|bool|bytes|list|dict|tuple|set|[\w.]+\.(?:[A-Z]\w+)")
_IS_NAME = re.compile(_NAME).fullmatch
_LOOKS_LIKE_DATA = re.compile(r"\d{3}|[_-]\d+$|\d[A-Za-z]+\d|^[a-z]+_[A-Za-z\d]*[A-Z]\w{8}").search

_VARYING = re.compile(
    rf"""(?<![0-9A-Za-z])(?!\ )(?:  # Each starts a word, and most places are ruled out at once.
          (?P<quoted> (?<!\w) b? (?: '(?:[^'\\\n]|\\.|(?<=\w)'(?=\w))*' | "(?:[^"\\\n]|\\.)*"
                                  | `[^`\n]*` | “[^”\n]*” ) (?!\w) )
        | (?P<value> (?<=\)=\() [^\n]* (?=\)\ ) | (?<=Failing\ row\ contains\ \() [^\n]* (?=\))
                   | (?<=input_value=) [^\n]*? (?=,\ input_type) )
        | (?P<url> \b[a-z][a-z0-9+]{{1,20}}://[^\s'"<>]*[^\s'"<>.,;:)\]] )
        | (?P<email> (?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)* )
        | (?P<path> (?<![\w/<>)])(?:[A-Za-z]:\\|~?/|\.\.?/)[^\s'"<>]*[^\s'"<>.,;:)\]]
                  | (?<![\w./-])[\w.-]+(?:/[\w.-]+)*/[\w-]+\.[a-z]\w{{1,4}}\b )
        | (?P<time> \b\d{{4}}-\d\d-\d\d(?:[T\ ]\d\d:\d\d[\d:.]*(?:Z|[+-]\d\d:?\d\d)?)? )
        | (?P<address> \b\d{{1,3}}(?:\.\d{{1,3}}){{3}}(?::\d+)?\b
                     | (?<![\w:])(?=[0-9a-f:]*\d)[0-9a-f]{{0,4}}(?::[0-9a-f]{{0,4}}){{3,7}}\b )
        | (?P<id> {_ID}
            | \b[a-z]{{2,8}}_(?=[a-z]*[A-Z0-9])(?![\d_]+\b)[0-9A-Za-z]{{12,}}\b
            | (?<![0-9A-Za-z])(?=(?:[A-Za-z]*\d+){{2}})(?=\d*[A-Za-z]+\d+[A-Za-z]+\d)
              [0-9A-Za-z]{{10,}}\b )
        | (?P<n> (?:(?<![\w>)-])-)?{_NUMBER} )
    )""",
    re.VERBOSE,
)
_REPEATED = re.compile(r"('?<\w+>'?)(?:, \1)+")
_IN_LIST = re.compile(r"\[('?<\w+>'?)(?:, …)?\]")


@functools.lru_cache(maxsize=4096)
def error_kind(error: str | None) -> str:
    """An error's text with placeholders, such as `<n>` and `<url>`, for the parts that vary."""
    kind = _masked((error or "no error text")[:_LONGEST])
    if not kind.isprintable():  # One plain line, which survives a form or a copy from a terminal.
        kind = escaped(" ".join(kind.split()))
    kind = _REPEATED.sub(r"\1, …", kind) if ", " in kind else kind
    return _IN_LIST.sub(r"[\1, …]", kind) if "[" in kind else kind


def _masked(text: str) -> str:
    def placeholder(match: re.Match[str]) -> str:
        if match.lastgroup == "quoted":
            return _quoted(match)
        if match.lastgroup == "n" and _is_code(match):
            return match[0]
        return f"<{match.lastgroup}>"

    return _VARYING.sub(placeholder, text)


def _is_code(match: re.Match[str]) -> bool:
    if len(match[0]) > 7:
        return False
    near = _CODE.finditer(match.string, max(match.start() - 24, 0), match.end() + 16)
    return any(code.start() <= match.start() < code.end() for code in near)


def _quoted(match: re.Match[str]) -> str:
    quoted, text = match[0].removeprefix("b"), match.string
    inside = quoted[1:-1]
    before = text[max(match.start() - 24, 0) : match.start()]
    if before.endswith("input_value="):
        return "<value>"
    if _IS_NAME(inside) and not _LOOKS_LIKE_DATA(inside):
        is_key = text.startswith(":", match.end()) and text[: match.start()].endswith(("{", ", "))
        if is_key or _BEFORE_NAME.search(before) or _AFTER_NAME.match(text, match.end()):
            return match[0]
        if _TYPE.fullmatch(inside) or _BEFORE_CODE.search(before):
            return match[0]
    is_message = " " in inside and (_BEFORE_MESSAGE.search(before) or _CODE.search(inside))
    if is_message or (inside.isdecimal() and _is_code(match)):
        return f"{quoted[0]}{inside if inside.isdecimal() else _masked(inside)}{quoted[-1]}"
    return "'<value>'"  # Python picks the quotes by the value, so they do not count.


def pattern_of(part: str) -> re.Pattern[str]:
    """What finds a part of an error, in any case. `<n>` and `<id>` match any number and id."""
    pattern = re.escape(part).replace("<n>", _NUMBER).replace("<id>", f"(?x-i:{_ID})")
    return re.compile(pattern, re.IGNORECASE)
