from tests.contract.conftest import backend_url, clock, deployment, world

__all__ = ["backend_url", "clock", "deployment", "world"]
