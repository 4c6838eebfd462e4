import contextlib

import pytest

from tests.support import STYLES, connected


@pytest.fixture(params=STYLES)
def open_queue(request):
    """A function from a URL and `connect`'s options to a queue, in each calling style."""
    with contextlib.ExitStack() as stack:

        def open_queue(url, **options):
            return stack.enter_context(connected(url, request.param, **options)).queue("jobs")

        yield open_queue
