"""Measures how `trainer` recovers from faults, and fails if a target is missed or bits differ."""

import argparse
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from . import chaos_jobs, kills, latency, memory, quiet
from .job import Failure, clean_up_on_signals
from .table import Row, show, show_heading
from .workload import CONFIG, Workload

SECTIONS: dict[str, Callable[[Workload, argparse.Namespace], Iterator[Row]]] = {
    "latency": lambda workload, args: latency.run(workload, args.ranks),
    "kills": lambda workload, args: kills.run(workload, args.ranks, args.rounds, args.seed),
    "chaos": lambda workload, args: chaos_jobs.run(workload, args.jobs, args.faults, args.seed),
    "quiet": lambda workload, args: quiet.run(workload, args.minutes),
    "memory": lambda workload, args: memory.run(workload, args.steps),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./x bench faults", description=__doc__)
    add, names = parser.add_argument, ", ".join(SECTIONS)
    add("sections", nargs="*", metavar="SECTION", help=f"{names}; all, unless some are named")
    add("--trainer", type=Path, required=True, help="the binary to measure")
    add("--plugins", type=Path, required=True, help="the folder that holds hiccup.wasm")
    add("--config", type=Path, default=CONFIG, help="the run to disturb (bench/mlp.toml)")
    add("--ranks", type=int, action="append", help="latency, kills: repeatable (2, 3 and 4)")
    add("--rounds", type=int, default=2, help="kills: pairs of runs (%(default)s)")
    add("--seed", type=int, default=1, help="kills, chaos (%(default)s)")
    add("--faults", type=int, default=200, help="chaos (%(default)s)")
    add(
        "--job",
        dest="jobs",
        action="append",
        choices=chaos_jobs.JOBS,
        help="chaos: repeatable (all)",
    )
    add("--minutes", type=float, default=10, help="quiet (%(default)s)")
    add("--steps", type=int, default=100_000, help="memory (%(default)s)")
    args = parser.parse_intermixed_args()
    args.sections, args.ranks = args.sections or list(SECTIONS), args.ranks or [2, 3, 4]
    args.jobs = args.jobs or list(chaos_jobs.JOBS)
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]}; choose from {names}")
    if min(*args.ranks, args.rounds, args.faults, args.minutes, args.steps) <= 0:
        parser.error("counts and lengths must be above 0")
    return args


def passes(section: str, args: argparse.Namespace) -> bool:
    """Runs a section. One that does not pass leaves its run folders to look into."""
    show_heading(section)
    scratch, passed = Path(tempfile.mkdtemp(prefix=f"trainer-{section}-")), True
    try:
        workload = Workload(args.trainer, args.plugins, scratch, args.config)
        for row in SECTIONS[section](workload, args):
            show(row)
            passed &= row.met
    except Failure as failure:
        print(f"  FAILED: {failure}")
        passed = False
    finally:
        if passed:
            shutil.rmtree(scratch, ignore_errors=True)
        else:
            print(f"  The runs are kept in {scratch}", flush=True)
    return passed


def main() -> None:
    args = parse_arguments()
    clean_up_on_signals()
    if failed := [section for section in args.sections if not passes(section, args)]:
        raise SystemExit(f"Not passed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
