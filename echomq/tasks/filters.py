"""Which jobs a list, a search or a bulk action is about."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Literal

from echomq import ids
from echomq.model import Job
from echomq.model.job import Tags
from echomq.model.search import Brief
from echomq.tasks import envelope
from echomq.tasks.error_kinds import error_kind, pattern_of
from echomq.tasks.text_match import TextMatch

MAX_TEXT = 1024
ABOVE_ALL = "K"  # Every job's id sorts below it.

_PAIR = re.compile(r"""(?:tag[: ] ?|\#)?["']?([^=:"']+?)["']? *(?:==?|:) *(["']?)(.+)\2""")


def first_id_at(time: int) -> str:
    """No job that was enqueued in that millisecond or later has a lower id."""
    ms = time // 1000 - ids.EPOCH_MS
    if ms > ids.MAX_SNOWFLAKE >> 22:
        return ABOVE_ALL
    return ids.encode(ids.compose(ids.EPOCH_MS + max(ms, 0), 0, 0))


def as_pair(text: str) -> tuple[str, str] | None:
    """The name and value in `name=value`, `name: value` or the like."""
    match = _PAIR.fullmatch(text)
    return (match[1], match[3]) if match else None


@dataclass(frozen=True)
class Filter:
    """Chooses jobs for a list. A job must fit every part that is given."""

    task: str | None = None
    """The name of its task, or as much of the name as `task_match` says."""
    group: str | None = None
    """Its group."""
    error: str | None = None
    """Part of its last error or of that error's kind, in upper or lower case."""
    kind: str | None = None
    """Exactly the `error_kind` of its last error."""
    text: str | None = None
    """Text in its arguments."""
    search: str | None = None
    """Text in its arguments, id, task, group, tags or last error."""
    tags: Tags = ()
    """Pairs of a name and a value that it has as tags."""
    # "end" is the full name or its end after a dot. "part" is any part, in any case.
    task_match: Literal["whole", "end", "part"] = "end"
    """Whether `task` is the whole name, its end after a dot, or any part of it."""
    # The time that a list shows: when it entered its state, is due or, if pending, was enqueued.
    since: datetime | None = None
    """The time by which its state is listed, such as when it ended, is this or later."""
    until: datetime | None = None
    """That time is before this."""

    def __bool__(self) -> bool:
        parts = self.group, self.error, self.kind, self.tags, self.since, self.until
        return self.reads_payloads or any(parts)

    @cached_property
    def reads_payloads(self) -> bool:
        """Whether `accepts_payload` can refuse a job."""
        return any((self.task, self.text, self.search))

    def accepts(self, job: Job) -> bool:
        """Whether a job fits every part but the times, by which a list seeks."""
        return self.accepts_row(job) and self.accepts_payload(job, job.payload)

    def accepts_row(self, job: Job | Brief) -> bool:
        """All that can be told without the payload."""
        if self.group and job.group != self.group:
            return False
        if self.tags and not all(tag in job.tags for tag in self.tags):
            return False
        if self.kind and error_kind(job.last_error) != self.kind:
            return False
        if not self.error:
            return True
        if not job.last_error:
            return False
        if self._error.search(job.last_error):
            return True
        # Only with its bracket, or "email" would choose every error that has an address in it.
        return "<" in self.error and self.error.casefold() in error_kind(job.last_error).casefold()

    def accepts_payload(self, job: Job | Brief, payload: bytes) -> bool:
        """The rest."""
        if self.task and not self.accepts_task(envelope.task_name(payload) or ""):
            return False
        if self.text and not self._text.fits(payload):
            return False
        return not self.search or self._is_found(job, payload)

    def accepts_task(self, name: str) -> bool:
        """Whether jobs of this task can fit."""
        if not self.task:
            return True
        if self.task_match == "part":
            return self.task.casefold() in name.casefold()
        return name == self.task or (self.task_match == "end" and name.endswith(f".{self.task}"))

    def _is_found(self, job: Job | Brief, payload: bytes) -> bool:
        folded, anywhere, keyword = self._search
        fields = f"{job.group or ''}\0{job.last_error or ''}"
        for name, value in job.tags:
            fields += f"\0{name}={value}"
        if folded in fields.casefold() or anywhere.fits(payload):
            return True
        start = payload[:300].decode("utf-8", "ignore").casefold()  # Reading the name is slower.
        if folded in start and folded in (envelope.task_name(payload) or "").casefold():
            return True
        if len(folded) >= 6 and str(self.search) in job.id:  # Any less is in ids by chance.
            return True
        return bool(keyword and keyword[0] in payload and keyword[1].fits(payload))

    @cached_property
    def _error(self) -> re.Pattern[str]:
        return pattern_of(self.error or "")

    @cached_property
    def _text(self) -> TextMatch:
        return TextMatch(self.text or "")

    @cached_property
    def _search(self) -> tuple[str, TextMatch, tuple[bytes, TextMatch] | None]:
        """The last is for `name=value`, as lists show a keyword argument."""
        text = self.search or ""
        pair = as_pair(text) if "=" in text else None
        keyword = pair and (pair[0].encode(errors="replace"), TextMatch(pair[1]))
        return text.casefold(), TextMatch(text), keyword


ANY = Filter()
