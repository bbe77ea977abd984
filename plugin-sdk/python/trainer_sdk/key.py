"""Counter-based randomness: a number is a pure function of a key and a counter.

The numbers are those of the Rust SDK, except that `normal` and `between` are not rounded to
float32 along the way.
"""

import math
from collections.abc import MutableSequence
from dataclasses import dataclass
from itertools import count
from typing import Any

_MASK = (1 << 64) - 1
_GOLDEN_RATIO = 0x9E37_79B9_7F4A_7C15
_UNIT = 2.0**-24


def _mix(x: int) -> int:
    """The finaliser of SplitMix64."""
    x &= _MASK
    x = (x ^ x >> 30) * 0xBF58_476D_1CE4_E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D0_49BB_1331_11EB & _MASK
    return x ^ x >> 31


@dataclass(frozen=True)
class Key:
    """Names a stream of random numbers."""

    value: int

    def at(self, number: int) -> "Key":
        """The key of a numbered part: an epoch, a position."""
        return Key(_mix(self.bits(number) + _GOLDEN_RATIO))

    def named(self, purpose: str) -> "Key":
        """The key of a named purpose."""
        encoded = purpose.encode()
        key = self.at(len(encoded))
        for byte in encoded:
            key = key.at(byte)
        return key

    def bits(self, counter: int) -> int:
        """Uniform on 64 bits."""
        return _mix(self.value ^ _mix((counter + 1) * _GOLDEN_RATIO))

    def uniform(self, counter: int) -> float:
        """Uniform on [0, 1)."""
        return (self.bits(counter) >> 40) * _UNIT

    def normal(self, counter: int) -> float:
        """Standard normal, by the Box-Muller transform."""
        bits = self.bits(counter)
        radius = math.sqrt(-2 * math.log(1 - (bits >> 40) * _UNIT))
        return radius * math.cos(math.tau * (bits & 0xFF_FFFF) * _UNIT)

    def stream(self) -> "Random":
        return Random(self)


class Random:
    """A key's numbers, one after another."""

    def __init__(self, key: Key) -> None:
        self._key = key
        self._counters = count()

    def bits(self) -> int:
        return self._key.bits(next(self._counters))

    def uniform(self) -> float:
        return self._key.uniform(next(self._counters))

    def normal(self) -> float:
        return self._key.normal(next(self._counters))

    def below(self, bound: int) -> int:
        """Uniform on `range(bound)`."""
        return self.bits() * bound >> 64

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * self.uniform()

    def chance(self, probability: float) -> bool:
        return self.uniform() < probability

    def shuffle(self, items: MutableSequence[Any]) -> None:
        for last in range(len(items) - 1, 0, -1):
            other = self.below(last + 1)
            items[last], items[other] = items[other], items[last]
