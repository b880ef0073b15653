"""Timing several calls against each other on a machine whose speed drifts."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from time import perf_counter, thread_time
from typing import TypeVar

import numpy as np

Input = TypeVar("Input")

# The calling thread's CPU time, which other programs do not add to. Windows counts that only in steps of 16 ms.
cpu_time = perf_counter if sys.platform == "win32" else thread_time


@dataclass(frozen=True)
class Timing:
    name: str
    median_ms: float
    p95_ms: float
    ratio: float  # speed over the first call's: the median, over rounds, of its time divided by this one's
    runs: int


def interleave(
    calls: Mapping[str, Callable[[Input], object]],
    inputs: Iterable[Input],
    warmup: int = 3,
    clock: Callable[[], float] = perf_counter,
) -> dict[str, Timing]:
    """Time every call on each of `inputs`, in an order that rotates from one round to the next.

    Drift then falls on all calls alike. Making an input is not timed, nor are `warmup` rounds on the first.
    """
    names = list(calls)
    rounds: list[list[float]] = []
    for number, value in enumerate(inputs):
        if number == 0:
            for name in names * warmup:
                calls[name](value)
        times = [0.0] * len(names)
        direction = -1 if number // len(names) % 2 else 1  # so that no call always follows the same one
        for turn in range(len(names)):
            index = (number + turn * direction) % len(names)
            start = clock()
            calls[names[index]](value)
            times[index] = 1000 * (clock() - start)
        rounds.append(times)
    table = np.array(rounds)  # [rounds,calls]
    medians, slowest = np.percentile(table, [50, 95], axis=0).tolist()
    ratios = np.median(table[:, :1] / table, axis=0).tolist()
    return {name: Timing(name, medians[i], slowest[i], ratios[i], len(rounds)) for i, name in enumerate(names)}
