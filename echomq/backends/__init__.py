"""The `Backend` interface, and its in-memory and Valkey implementations."""
