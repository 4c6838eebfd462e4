"""The backend for Valkey and Redis. It imports nothing here, as redis-py is slow to import."""
