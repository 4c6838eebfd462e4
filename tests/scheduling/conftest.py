from tests.contract.conftest import backend_url, clock, world

__all__ = ["backend_url", "clock", "world"]
