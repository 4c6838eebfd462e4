"""Waiting for a live page, whose clock the tests hold."""


def next_update(page):
    """Skip the wait for the page's next look at the server."""
    page.clock.fast_forward(10_000)


def updated(page):
    page.evaluate("window.seen = false; addEventListener('refreshed', () => window.seen = true)")
    next_update(page)
    while not page.evaluate("window.seen"):
        page.wait_for_timeout(20)
