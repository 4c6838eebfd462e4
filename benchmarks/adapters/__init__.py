"""One file a system, holding its best settings. Each is imported only in its own environment.

An adapter runs `handlers.job` and defines:

- `work()`, which runs one worker until it is killed;
- `Blocking`, a `BlockingClient`, if the system has a blocking API;
- `connect()`, an async context manager that gives an `AsyncClient`, if it has an asyncio one.

A system that enqueues in a transaction has clients of the kind in `benchmarks.transactions`.

Its entry in `benchmarks.systems` says which of these exist and what to install.
"""
