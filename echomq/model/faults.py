"""A job's last failures, stored so that text which repeats is stored once.

Jobs that fail alike have the same frames and differ in their messages. So a traceback is cut in
two: its frames, which the queue's jobs share under a hash, and the rest, which stays in the fault
unless it is long. A shared text is deleted with the last job that uses it.
"""

import base64
import functools
import hashlib
import re
from collections.abc import Mapping, Sequence

from echomq.model.job import Fault, Job
from echomq.model.state import Draft
from echomq.model.task_counts import count_task
from echomq.model.tuning import FAULT_WEIGHT, MAX_FAULTS, REPEAT_OVER, TEXT_WEIGHT

REPEATED = "(as the next)"
SHARE_OVER = 256  # Sharing a shorter text would cost about as much as it saves.

_GAP, _MESSAGE = "\x1e", "\x1f"  # They stand for text that was cut out.
_HEADING = re.compile(r"\(shared traceback ([\w -]+)\)\n")
_FRAMES = re.compile(
    r"""(?mx) ^( (?:
        (?:\ +\|\ )? \ \ File\ ".*\n  (?: (?:\ +\|\ )? \ {4} (?!\ *[|+]) .*\n )*
        | [ |+]* (?:(?:Exception\ Group\ )?Traceback|During\ handling|The\ above\ exception) .*\n
        | [ |]* (?:\+[-+ \d]*)? \n
    )+ )"""
)


def _message_of(error: str) -> str:
    """Without the exception's name, which a traceback spells with its module."""
    return error.partition(": ")[2] or error


@functools.lru_cache(maxsize=64)
def _key_of(text: str) -> str:
    digest = hashlib.blake2b(text.encode(), digest_size=12).digest()
    return base64.urlsafe_b64encode(digest).decode()


@functools.lru_cache(maxsize=64)
def split_traceback(error: str, traceback: str) -> tuple[str, Mapping[str, str]]:
    """What the fault holds in the traceback's place, and the texts to share, by their keys."""
    if len(traceback) <= SHARE_OVER or _GAP in traceback or _MESSAGE in traceback:
        return traceback, {}
    message = _message_of(error)
    if '  File "' in traceback:
        pieces = _FRAMES.split(traceback)
        frames, rest = _GAP.join(["", *pieces[1::2], ""]), _GAP.join(pieces[::2])
    else:  # It is not Python's, so only the message is known to differ between jobs.
        before, rest, after = traceback.rpartition(message or _GAP)
        frames = before + _GAP + after
    rest = rest.replace(message, _MESSAGE) if message else rest
    texts, rest = ([frames, rest], "") if len(rest) > SHARE_OVER else ([frames], rest)
    keys = [*map(_key_of, texts)]
    return f"(shared traceback {' '.join(keys)})\n{rest}", dict(zip(keys, texts, strict=True))


def keys_in(stored: str) -> list[str]:
    """The shared texts that a stored traceback needs."""
    return heading[1].split() if (heading := _HEADING.match(stored)) else []


def join_traceback(error: str, stored: str, shared: Mapping[str, str]) -> str:
    heading = _HEADING.match(stored)
    if not heading or not all(key in shared for key in heading[1].split()):
        return stored
    frames, *long_rest = (shared[key] for key in heading[1].split())
    rest = "".join(long_rest) or stored[heading.end() :]
    pieces = iter(rest.replace(_MESSAGE, _message_of(error)).split(_GAP))
    return re.sub(_GAP, lambda _: next(pieces, ""), frames)


def expand(stored: Sequence[Fault], shared: Mapping[str, str]) -> list[Fault]:
    """The faults with their whole texts."""
    faults, error, traceback = [], REPEATED, REPEATED
    for fault in reversed(stored):
        error = error if fault.error == REPEATED else fault.error
        traceback = traceback if fault.traceback == REPEATED else fault.traceback
        faults.append(Fault(*fault[:2], error, join_traceback(error, traceback, shared)))
    return faults[::-1]


def _size(*texts: str) -> int:
    return sum(len(text.encode()) for text in texts)


def _unless_repeated(old: str, new: str) -> str:
    return REPEATED if old == new and _size(old) > REPEAT_OVER else old


def log_fault(q: Draft, job: Job, error: str, traceback: str = "") -> Job:
    traceback, texts = split_traceback(error, traceback)
    faults = [*q.faults.get(job.id, ())]
    # The row holds the last error too.
    weight = FAULT_WEIGHT + _size(error, traceback) + (0 if faults else _size(error))
    if faults:  # The older one gives way, as it is the first to leave the ring.
        old = faults[-1]
        short = _unless_repeated(old.error, error), _unless_repeated(old.traceback, traceback)
        faults[-1] = Fault(old.at, old.token, *short)
        weight -= _size(old.error, old.traceback) - _size(*short)
    faults.append(Fault(q.now, job.attempts, error, traceback))
    q.faults = q.faults.set(job.id, tuple(faults[-MAX_FAULTS:]))
    weight += sum(_use_text(q, job, key, text) for key, text in texts.items())
    release_shared(q, job.id, job.faults - MAX_FAULTS)
    q.totals = q.totals._replace(failed=q.totals.failed + 1)
    count_task(q, job, "failed")
    weight = job.weight + (weight if job.faults < MAX_FAULTS else 0)
    return job._replace(last_error=error, faults=job.faults + 1, weight=weight)


def _use_text(q: Draft, job: Job, key: str, text: str) -> int:
    """Gives the weight that this adds. The first job to use a text bears that of the text."""
    used = dict(q.text_keys.get(job.id, ()))
    weight = (key not in used) * TEXT_WEIGHT + (key not in q.texts) * _size(text)
    q.text_keys = q.text_keys.set(job.id, tuple({**used, key: job.faults}.items()))
    q.texts, q.sharers = q.texts.set(key, text), q.sharers.add((key, job.id))
    return weight


def release_shared(q: Draft, id: str, upto: int) -> None:
    """Give up the texts that no fault after the one numbered `upto` uses."""
    used = q.text_keys.get(id, ())
    for key in (key for key, last in used if last <= upto):
        q.sharers = q.sharers.discard((key, id))
        if next(q.sharers.iter_from((key, "")), ("",))[0] != key:
            q.texts = q.texts.delete(key)
    left = tuple(pair for pair in used if pair[1] > upto)
    q.text_keys = q.text_keys.set(id, left) if left else q.text_keys.delete(id)
