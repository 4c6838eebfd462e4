"""The executors, which run handlers: as coroutines, on threads, or in child processes."""
