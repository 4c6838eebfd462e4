from collections import Counter

from tests.contract.limiter_machine import Simulation


def test_the_lua_agrees_with_the_model_and_no_limiter_is_exceeded(server):
    met = Counter()
    for seed in range(6):
        Simulation(server, seed, met, is_steady=seed % 2 == 0).run(300)
    assert min(met["woken"], met["refused"]) > 20
