"""Runs that are disturbed from outside, and must end on the bits of a fault-free one."""

import gzip
import json
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from signal import SIGKILL, SIGSTOP, Signals

from faults.events import Event
from faults.job import Failure, Job

from .stage import KIT, Stage, require, require_no_fault, summary

CONFIG = KIT / "bench/gpu_kit/faults.toml"
# In samples: every 20 steps.
HANGS = "--set=data.train.transforms.1.every=2400"
STEPS_BETWEEN = 5
# For NCCL, whose log should be enough to say why it does not connect.
NCCL = {"NCCL_DEBUG": "INFO", "NCCL_MAX_CTAS": "2"}
CONNECTING_SECONDS = 25

Way = Callable[[Stage, str, bool], AbstractContextManager[Job]]


def start(
    stage: Stage, out: str, *flags: str, ranks: int = 1, variables: dict[str, str] | None = None
) -> Job:
    common = ["--device=cuda", f"--plugins={stage.scratch}"]
    return stage.train(CONFIG, out, *common, *flags, ranks=ranks, variables=variables)


def go_on(job: Job) -> None:
    job.log.read()
    job.reach(job.log.highest_step + STEPS_BETWEEN)


def inject(job: Job, signal: Signals, kind: str) -> str:
    since = job.log.mark()
    job.signal_rank(0, signal)
    fault = job.expect("fault", since, kind=kind, rank=0)
    job.expect("rank_joined", since, rank=0)
    go_on(job)
    return f"at step {fault.step}: {fault.message}"


def require_baseline_bits(stage: Stage, stopped: Job, *flags: str) -> str:
    """Resumes a stopped run on one rank, and compares it with a fault-free one."""
    length = f"--set=train.max_steps={stopped.log.highest_step + STEPS_BETWEEN}"
    name = stopped.out.name
    with (
        start(stage, name, length, *flags) as resumed,
        start(stage, f"{name}-calm", length) as baseline,
    ):
        hashes = resumed.finish(), baseline.finish()
    require(resumed.log.find("resumed"), "it started afresh, and did not resume")
    require_no_fault(baseline)

    def losses(events: list[Event]) -> dict[int, float]:
        return {it.step: it.loss for it in events if it.event == "step"}

    found, expected = losses(stopped.log.events + resumed.log.events), losses(baseline.log.events)
    first = next((step for step in expected if found.get(step) != expected[step]), None)
    require(hashes[0] == hashes[1], f"the weights differ, and the losses from step {first} on")
    return f"the calm bits after {len(expected)} steps"


def one_rank(stage: Stage) -> None:
    with start(stage, "one", HANGS) as job:
        with stage.check("a plugin hangs") as record:
            record["remark"] = job.expect("fault", kind="plugin_timeout").message
            go_on(job)
        with stage.check("a rank is killed") as record:
            record["remark"] = inject(job, SIGKILL, "rank_exit")
        with stage.check("a rank is frozen") as record:
            record["remark"] = inject(job, SIGSTOP, "rank_silent")
        with stage.check("SIGTERM and resume") as record:
            job.stop()
            record["remark"] = require_baseline_bits(stage, job, HANGS)


def sharding(is_sharded: bool) -> str:
    return f"--set=train.shard={json.dumps(is_sharded)}"


def as_two_ranks(stage: Stage, out: str, is_sharded: bool) -> Job:
    variables = {**NCCL, "NCCL_MULTI_RANK_GPU_ENABLE": "1"}
    return start(stage, out, sharding(is_sharded), ranks=2, variables=variables)


@contextmanager
def as_two_machines(stage: Stage, out: str, is_sharded: bool) -> Iterator[Job]:
    """NCCL looks for a shared card only among the ranks of one host, and so uses its sockets."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = ["--nodes=2", f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"]
    variables = {**NCCL, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    variables["TRAINER_SECRET"] = secrets.token_hex(16)

    def machine(nth: int, folder: str) -> Job:
        own = {**variables, "NCCL_HOSTID": f"machine-{nth}"}
        return start(
            stage, folder, *flags, f"--node-rank={nth}", sharding(is_sharded), variables=own
        )

    with machine(0, out) as job, machine(1, f"{out}-second"):
        yield job


def why_not_connected(stage: Stage, job: Job) -> str | None:
    patience = job.patience
    job.patience = patience if stage.is_stand_in else CONNECTING_SECONDS
    try:
        job.wait("a first step", lambda: job.log.find("fault") or job.log.find("step"))
        require_no_fault(job)
    except Failure as failure:
        return str(failure)
    job.patience = patience
    return None


def two_ranks(stage: Stage, is_sharded: bool) -> None:
    has_two = len(stage.machine["gpus"]) > 1
    ways: dict[str, Way] = {
        "on two cards" if has_two else "with NCCL_MULTI_RANK_GPU_ENABLE=1": as_two_ranks,
        "as two machines, by NCCL_HOSTID": as_two_machines,
    }
    kind = "sharded ranks" if is_sharded else "ranks"
    with stage.check(f"two {kind} through NCCL, one of them killed") as record:
        refusals = record["did_not_work"] = {}
        for nth, (name, way) in enumerate(ways.items()):
            with way(stage, f"two-{kind.split()[0]}-{nth}", is_sharded) as job:
                if why := why_not_connected(stage, job):
                    require(not has_two, why)
                    refusals[name] = why
                    continue
                go_on(job)
                inject(job, SIGKILL, "rank_exit")
                job.stop()
            counts = summary(job)["micro_batches"]
            require(len(counts) == 2 and all(counts), f"the ranks computed {counts} micro-batches")
            record["remark"] = f"{name}: {require_baseline_bits(stage, job)}"
            return
        record["status"] = "skipped"
        record["remark"] = "neither way of putting two ranks on one card works here"


def run(stage: Stage) -> None:
    plugin = gzip.decompress((KIT / "hiccup.wasm.gz").read_bytes())
    (stage.scratch / "hiccup.wasm").write_bytes(plugin)
    one_rank(stage)
    two_ranks(stage, is_sharded=False)
    two_ranks(stage, is_sharded=True)
