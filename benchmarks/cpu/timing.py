"""Times contestants fairly on a noisy machine."""

import ctypes
import statistics
import time

IDLE_SECONDS = 0.25  # Longer than any contestant's workers spin.


def recycle_freed_memory():
    """Otherwise whoever allocates its result is timed taking page faults."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)


def best_times(contestants, rounds, seconds=0.15):
    """Each contestant's lowest median over some rounds, taken in turn so that noise falls on all alike."""
    best = {}
    for _ in range(rounds):
        for name, run in contestants.items():
            time.sleep(IDLE_SECONDS)
            samples = []
            while sum(samples) < seconds or len(samples) < 3 and sum(samples) < 5 * seconds:
                start = time.perf_counter()
                run()
                samples.append(time.perf_counter() - start)
            best[name] = min(best.get(name, float("inf")), statistics.median(samples))
    return best
