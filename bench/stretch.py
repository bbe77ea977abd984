"""A stretch of training or loading, which both sides time by the same rule."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

# The clock starts when the first step ends that is this long after the very first.
WARM_SECONDS = 0.5
MIN_STEPS = 2


@dataclass(frozen=True)
class Stretch:
    samples_per_second: float
    peak_bytes: int
    # Only `trainer` gives them here.
    parameters: int = 0


# Runs one way of doing the work, for at least so many seconds.
Side = Callable[[float], Stretch]


def time_steps(steps: Iterator[int], seconds: float, settle: Callable[[], object]) -> float:
    """Samples a second, of steps that yield their samples. `settle` waits for work under way."""
    next(steps)
    warm = time.perf_counter() + WARM_SECONDS
    while time.perf_counter() < warm:
        next(steps)
    settle()
    start, sizes = time.perf_counter(), list[int]()
    while len(sizes) < MIN_STEPS or time.perf_counter() - start < seconds:
        sizes.append(next(steps))
    settle()
    return sum(sizes) / (time.perf_counter() - start)


def serve(*services: Callable[..., Any]) -> None:
    """Answers each line of standard input, which names a function and gives its arguments."""
    named = {service.__name__: service for service in services}
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(named[name](**arguments)), file=answers, flush=True)
