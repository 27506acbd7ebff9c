"""Times the gallery's kernels in checked mode, as a multiple of their normal time."""

import argparse
import functools
import os
import sys
import timeit
from pathlib import Path

sys.path += [str(Path(__file__).parent / "cpu"), str(Path(__file__).parents[1] / "examples")]

import torch
from cases import CASES

import hipsr_dsl as hipsr

LEVELS = ("0", "bounds", "1")


def seconds_by_level(launches, rounds):
    """The levels take turns, so that noise falls on all alike."""
    best = dict.fromkeys(LEVELS, float("inf"))
    for _ in range(rounds):
        for level in LEVELS:
            os.environ["HIPSR_CHECK"] = level
            best[level] = min(
                best[level], *timeit.repeat(functools.partial(repeat, launches), number=1, repeat=3)
            )
    os.environ["HIPSR_CHECK"] = "0"
    return best


def repeat(launches):
    for launch in launches:
        launch.kernel[launch.grid](*launch.args, **launch.kwargs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[case.name for case in CASES])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["HIPSR_CHECK"] = "0"
    print(f"{'kernel':14} {'shape':20} {'normal':>10} {'bounds':>8} {'with races':>11}")
    for case in (case for case in CASES if case.name in options.names):
        for shape in (case.shape, case.ragged_shape):
            with hipsr.record_launches() as launches:
                case.ours(*case.inputs(shape, torch.float32))
            normal, bounds, races = seconds_by_level(launches, options.rounds).values()
            row = f"{normal * 1e3:7.2f} ms {bounds / normal:7.2f}x {races / normal:10.2f}x"
            print(f"{case.name:14} {shape!s:20} {row}", flush=True)


if __name__ == "__main__":
    main()
