"""The app that the image runs. Its server comes from ECHOMQ_URL."""

import asyncio

from echomq import App

app = App()


@app.task(name="nap")
async def nap(seconds: float) -> float:
    print(f"sleeping for {seconds} s")
    await asyncio.sleep(seconds)
    return seconds
