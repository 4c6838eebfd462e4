"""The worker.

Its parts, each with one duty and, but for the coroutines, on threads that no handler can block:

- `claimer` settles finished jobs and claims more; `waiters` tell it when there are some or, for a
  single queue, the `sentry` has the server claim one the moment that it comes.
- `slots` hands jobs to the executors: `coroutines`, `threads` and `processes`.
- `keeper` renews leases; `heartbeat` lists the worker; `courier` fires schedules and relays news.
- `watchdog` enforces timeouts, and gives back what has not started.
- `crew` wires them together, and `shutdown` stops them in order.
"""

from echomq.worker.worker import Worker, WornOut

__all__ = ["Worker", "WornOut"]
