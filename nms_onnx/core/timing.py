"""Timing several calls against each other on a machine whose speed drifts."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
    """The timing of each call, over all the rounds of `time_rounds`."""
    timings = summarise_rounds(list(calls), np.array(list(time_rounds(list(calls.values()), inputs, warmup, clock))))
    return {timing.name: timing for timing in timings}


def time_rounds(
    calls: Sequence[Callable[[Input], object]], inputs: Iterable[Input], warmup: int, clock: Callable[[], float]
) -> Iterator[list[float]]:
    """For each of `inputs`, yield the milliseconds of every call. The calls' order rotates from round to round.

    Drift then falls on all calls alike. Making an input is not timed, nor are `warmup` rounds on the first.
    """
    for number, value in enumerate(inputs):
        if number == 0:
            for call in [*calls] * warmup:
                call(value)
        times = [0.0] * len(calls)
        direction = -1 if number // len(calls) % 2 else 1  # so that no call always follows the same one
        for turn in range(len(calls)):
            index = (number + turn * direction) % len(calls)
            start = clock()
            calls[index](value)
            times[index] = 1000 * (clock() - start)
        yield times


def summarise_rounds(names: Sequence[str], times: np.ndarray) -> list[Timing]:
    """The timing of each named call, from milliseconds [rounds,calls]."""
    medians, slowest = np.percentile(times, [50, 95], axis=0).tolist()
    ratios = np.median(times[:, :1] / times, axis=0).tolist()
    return [Timing(name, medians[i], slowest[i], ratios[i], len(times)) for i, name in enumerate(names)]
