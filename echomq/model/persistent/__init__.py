"""Immutable collections whose versions share structure. They know nothing of queues."""
