"""Trains `examples/faults.toml` with and without hangs and a kill, and compares the weights."""

import argparse
from pathlib import Path
from signal import SIGKILL

from .job import Failure, Job, clean_up_on_signals

RANKS = 2
VICTIM = 1


def start(command: list[str], out: Path) -> Job:
    # An earlier run's events would be taken for this one's.
    (out / "events.jsonl").unlink(missing_ok=True)
    return Job([*command, "--overwrite"], out, RANKS, echo=True)


def train_baseline(command: list[str]) -> str:
    print("First, a run in which nothing goes wrong.", flush=True)
    never = "--set=data.train.transforms.1.every=0"
    with start([*command, never], Path("runs/faults-calm")) as job:
        return job.finish()


def train_through_faults(command: list[str]) -> str:
    print("\nNow the same run, with a plugin that hangs.", flush=True)
    with start(command, Path("runs/faults")) as job:
        hang = job.expect("fault", kind="plugin_timeout")
        job.reach(hang.step + 100)
        print(f"Killing rank {VICTIM}: kill -9 {job.log.pids[VICTIM]}", flush=True)
        job.signal_rank(VICTIM, SIGKILL)
        job.expect("fault", kind="rank_exit", rank=VICTIM)
        return job.finish()


def main() -> None:
    parser = argparse.ArgumentParser(prog="./x faults", description=__doc__)
    parser.add_argument("--trainer", required=True, help="the binary to run")
    parser.add_argument("--plugins", required=True, help="the folder that holds hiccup.wasm")
    args = parser.parse_args()
    clean_up_on_signals()
    command = [args.trainer, "--config=examples/faults.toml", f"--plugins={args.plugins}"]
    try:
        baseline, disturbed = train_baseline(command), train_through_faults(command)
    except Failure as failure:
        raise SystemExit(f"error: {failure}") from None
    print(f"\nwithout faults  {baseline}\nwith faults     {disturbed}")
    if baseline != disturbed:
        raise SystemExit("error: the weights differ")
    print("The weights are the same, bit for bit.")


if __name__ == "__main__":
    main()
