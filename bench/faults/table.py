"""The table of results, printed a row at a time because a section takes minutes."""

from typing import NamedTuple


class Row(NamedTuple):
    what: str
    measured: str
    target: str
    met: bool
    details: tuple[str, ...] = ()


def none_of(what: str, found: list[str]) -> Row:
    return Row(what, str(len(found)), "0", not found, details=tuple(found[:5]))


def same_bits(hashes: list[str], baseline: str) -> Row:
    same = hashes.count(baseline)
    return Row(
        "runs identical to a fault-free run", f"{same} of {len(hashes)}", "all", same == len(hashes)
    )


def show_heading(section: str) -> None:
    print(f"{section:<50}{'measured':<42}target", flush=True)


def show(row: Row) -> None:
    verdict = "" if row.met else "MISSED"
    print(f"  {row.what:<48}{row.measured:<42}{row.target:<12}{verdict}".rstrip(), flush=True)
    for detail in row.details:
        print(f"    {detail}", flush=True)
