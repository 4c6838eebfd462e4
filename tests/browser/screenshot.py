"""Remake docs/images/dashboard.png, after five minutes of real work to fill its charts.

.venv/bin/python -m tests.browser.screenshot
"""

import math
import random
import time
from pathlib import Path

from echomq.web import Site
from tests.browser import shop
from tests.browser.chromium import chromium
from tests.support import working
from tools.servers import Server

IMAGE = Path(__file__).parents[2] / "docs" / "images" / "dashboard.png"
SECONDS = 330


def trade(seconds):
    for second in range(seconds):
        pace = 1 + 0.35 * math.sin(second / 28) + 0.15 * math.sin(second / 9)
        customers = random.choices(shop.CUSTOMERS, [8, 4, 0.3, 2, 1, 1], k=round(12 * pace))
        calls = [shop.webhook(customer) for customer in customers]
        for order in random.sample(range(10_000, 99_999), round(30 * pace)):
            calls.append(shop.send_receipt.prepare(order, to=f"buyer{order}@example.com"))
        if second % 6 == 0:
            calls.append(shop.transcode.prepare(f"upload-{second}.mov", 700))
        shop.app.enqueue_many(calls)
        time.sleep(1)


def main():
    with Server() as server:
        shop.app.use(server.url)
        shop.stock()
        with working(shop.app, concurrency=32), Site(shop.app) as site, chromium() as browser:
            page = browser.new_page(viewport={"width": 1200, "height": 850})
            trade(SECONDS)
            page.goto(site.url)
            page.screenshot(path=IMAGE)


if __name__ == "__main__":
    main()
