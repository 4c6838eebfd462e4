"""The `echomq_kit` fixture, which pytest finds by itself."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from echomq.testing import Kit


@pytest.fixture
def echomq_kit() -> Iterator[Callable[..., Kit]]:
    """`echomq_kit(app)` puts an app in memory, on a fake clock, until the test ends."""
    from echomq.testing import Kit

    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(Kit(*args, **kwargs))
