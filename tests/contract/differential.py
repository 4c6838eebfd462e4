"""`make differential`: compare the model with the Lua for a long time, on fresh seeds."""

import argparse
import secrets
import time

from tests.contract.machine import compare
from tools.servers import any_server

EXAMPLES = 30  # For each seed: a few seconds' worth, so that a failure is quick to replay.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="start no seed after this long")
    parser.add_argument("--seed", type=int, help="run only this seed")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    with any_server() as server:
        while True:
            seed = secrets.randbits(32) if args.seed is None else args.seed
            print(f"seed {seed}: ", end="", flush=True)
            try:
                met = compare(server, EXAMPLES, seed=seed)
            except Exception as error:
                error.add_note(f'Replay it with: make differential ARGS="--seed {seed}"')
                raise
            print(f"agreed on {met['commands']:,} commands")
            if args.seed is not None or time.monotonic() >= deadline:
                break


if __name__ == "__main__":
    main()
