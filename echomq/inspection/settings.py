"""Limits as an operator reads and types them, in `echomq limit` and on the pages alike."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from echomq import model
from echomq.errors import InvalidInput
from echomq.inspection.typed import parse_age
from echomq.model import Scope
from echomq.model.job import SECOND
from echomq.queue import Queue, validation
from echomq.queue.reasons import rate_text
from echomq.wording import UNITS, exact_duration

__all__ = ["LIMITER_SETTINGS", "SETTINGS", "Setting", "SettingValue", "change_settings", "settings"]

_YES, _NO = ("yes", "y", "true", "t", "on", "1"), ("no", "n", "false", "f", "off", "0")


def _whole(least: int, most: int = validation.MAX_COUNT) -> Callable[[str, str], int]:
    def parse(name: str, text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
            raise _refusal(name, f"a whole number of {least} or more", text)
        return validation.whole(name, int(text), least, most)

    return parse


def _flag(name: str, text: str) -> bool:
    if text.lower() not in _YES + _NO:
        raise _refusal(name, "yes or no", text)
    return text.lower() in _YES


def _age(name: str, text: str) -> int:
    """A unit is required: days that were taken for seconds would delete every dead job."""
    if (seconds := parse_age(text)) is None:
        raise _refusal(name, f"a number and one of {', '.join(dict(UNITS))}, such as 7d", text)
    return validation.micros(name, seconds, positive=True)


def _rates(_: str, text: str) -> Any:
    return validation.shared_limits(..., re.split(r"\s*,\s*", text))["rates"]


def _refusal(name: str, wanted: str, text: str) -> InvalidInput:
    return InvalidInput(f"{name} takes {wanted}, not {validation.shown(text)}")


@dataclass(frozen=True)
class Setting:
    name: str  # Of the option, and of the form's field.
    field: str  # Of the store's record.
    label: str
    hint: str
    parse: Callable[[str, str], Any]  # From its name and a text, to what is stored.
    show: Callable[[Any], str] = str
    choices: tuple[str, ...] = ()

    def text(self, stored: Any) -> str:
        return "" if stored is None else self.show(stored)


_CONCURRENCY = Setting(
    "concurrency", "concurrency", "Concurrency", "Jobs at once, across all workers.", _whole(1)
)
_RATE = Setting(
    "rate",
    "rate",
    "Rate",
    "Such as 100/s, 600/min or 5/10s.",
    lambda _, text: validation.rate(text),
    rate_text,
)
_ORDERED = Setting(
    "ordered",
    "ordered",
    "Ordered",
    "One job at a time, in order.",
    _flag,
    lambda ordered: "yes" if ordered else "no",
    ("yes", "no"),
)
_MAX_PENDING = Setting(
    "max-pending", "max_pending", "Max pending", "Enqueues are refused at this many.", _whole(1)
)
_WEIGHT = Setting(
    "weight",
    "weight",
    "Weight",
    "How many turns it gets to one of a group with no weight. Up to 1,000.",
    _whole(1, validation.MAX_WEIGHT),
)
_DEAD_COUNT = Setting("dead-count", "count", "Count", "Keep only this many, the newest.", _whole(0))
_DEAD_AGE = Setting(
    "dead-age",
    "age",
    "Age",
    "Keep them this long: 7d, 12h, 30min.",
    _age,
    lambda age: re.sub("[ ,]", "", exact_duration(age / SECOND)),
)
SETTINGS: dict[Scope, tuple[Setting, ...]] = {
    Scope.QUEUE: (_CONCURRENCY, _RATE, _MAX_PENDING),
    Scope.GROUPS: (_CONCURRENCY, _RATE, _ORDERED, _MAX_PENDING),
    Scope.GROUP: (_CONCURRENCY, _RATE, _ORDERED, _MAX_PENDING, _WEIGHT),
    Scope.DEAD: (_DEAD_COUNT, _DEAD_AGE),
}

LIMITER_SETTINGS = (
    replace(_CONCURRENCY, hint="Jobs at once, across all queues."),
    Setting(
        "rate",
        "rates",
        "Rate",
        "Such as 100/s. Put commas between rates that must all hold: 10/s, 500/min.",
        _rates,
        lambda rates: ", ".join(map(rate_text, rates)),
    ),
)


@dataclass(frozen=True)
class SettingValue:
    setting: Setting
    text: str  # Empty if there is no such limit.
    declared: str  # What code declares, if it does.
    default: str  # For one group or key, what applies while it has no value of its own.

    @property
    def note(self) -> str:
        """What a deploy does to a change."""
        if not self.declared:
            return ""
        subject = "A change here" if self.text == self.declared else "The value set here"
        return (
            f"Code declares {self.declared}. {subject} lasts through restarts and deploys, "
            "until a deploy changes or removes that declaration."
        )


def settings(queue: Queue, group: str | None = None) -> dict[Scope, list[SettingValue]]:
    """Those of a queue, or of one of its groups."""
    stats = queue.backend.run(queue.name, model.Stats())
    if group is not None:
        command = model.Groups([validation.text("group", group)])
        [(_, own)] = queue.backend.run(queue.name, command)
        return {
            Scope.GROUP: [
                SettingValue(
                    s, s.text(getattr(own, s.field)), "", s.text(getattr(stats.defaults, s.field))
                )
                for s in SETTINGS[Scope.GROUP]
            ]
        }
    apps = queue.backend.run(queue.name, model.Apps()).apps
    declared = {item: value for app in apps for item, value in app.declared.owned().items()}
    records = {Scope.QUEUE: stats.own, Scope.GROUPS: stats.defaults, Scope.DEAD: stats.dead_limit}
    return {
        scope: [
            SettingValue(
                s, s.text(getattr(record, s.field)), s.text(declared.get(f"{scope} {s.field}")), ""
            )
            for s in SETTINGS[scope]
        ]
        for scope, record in records.items()
    }


def change_settings(
    queue: Queue, texts: Mapping[Scope, Mapping[str, str]], group: str | None = None
) -> None:
    """Set each limit that is named in `texts`; "none" lifts one. A bad value changes no other."""
    commands = []
    for scope, given in texts.items():
        changes = parse_settings(SETTINGS[scope], given)
        name = validation.text("group", group) if scope is Scope.GROUP else ""
        commands += [model.Limit(scope, changes, name)] * bool(changes)
    for command in commands:
        queue.backend.run(queue.name, command)


def parse_settings(known: Sequence[Setting], texts: Mapping[str, str]) -> dict[str, Any]:
    """What to store, by field, for those that are named in `texts`."""
    return {each.field: _parse(each, texts[each.name]) for each in known if each.name in texts}


def _parse(setting: Setting, text: str) -> Any:
    text = text.strip()
    return None if text.lower() == "none" else setting.parse(setting.name, text)
