"""Tasks with named limiters, for worker processes."""

import asyncio

from echomq import App, current

app = App()
tokens = app.limiter("tokens", rate="100/h")
one_place = app.limiter("one", concurrency=1)
by_tenant = tokens.using(key=lambda tenant: tenant, cost=lambda estimate: estimate)


async def spend_and_hold(tenant, estimate, costs):
    for cost in costs:
        await current().aspend(tokens, cost)
    await by_tenant.ahold(60)


spend_tokens = {
    executor: app.task(spend_and_hold, name=executor, executor=executor, limits=[by_tenant])
    for executor in ("async", "thread", "process")
}


@app.task(limits=[one_place])
async def hold_a_place():
    await asyncio.Event().wait()
