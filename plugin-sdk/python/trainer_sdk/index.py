"""A dataset's index: bytes written once in `build_index`, then shared by every instance.

What the host refuses is an `OSError`.
"""

from ._services import services


def append(data: bytes) -> None:
    """Adds bytes at the end."""
    services.append_index(data, stamps=False)


def append_stamps(data: bytes) -> None:
    """Adds bytes that differ between copies of the same data.

    A resumed run compares all other bytes with those that it began with.
    """
    services.append_index(data, stamps=True)


def reserve(size: int) -> None:
    """Fails if that many more bytes would pass `limits.index_size`."""
    services.reserve_index(size)


def size(*, earlier: bool = False) -> int:
    """The number of bytes so far. `earlier` is the index that a rescan is replacing, if any."""
    return services.index_size(of_earlier=earlier)


def read(offset: int, length: int, *, earlier: bool = False) -> bytes:
    """Exactly `length` bytes from `offset`."""
    return services.read_index(offset, length, of_earlier=earlier)
