"""A run through a seeded mix of faults, stops and resumes, which must match a fault-free run.

The seed fixes the faults, their order and their victims, but not where in a step they land. Each
must be seen to take effect. A hang, or a process that outlives its supervisor, ends the section.
"""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import cycle, islice, pairwise
from pathlib import Path
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM, Signals

from .events import Event
from .job import Failure, Job
from .table import Row, none_of, same_bits
from .workload import ENDLESS, Workload

SILENCE_MS = 500
HICCUP = "a hiccup after"
FLAGS = [
    f"--set=limits.silence={SILENCE_MS}ms",
    "--set=checkpoint.every_steps=50",
]


def damage(checkpoint: Path, chance: random.Random) -> str:
    """Flips a byte in one of its files or cuts one short, and says which."""
    files = sorted(path for path in checkpoint.rglob("*") if path.is_file() and path.stat().st_size)
    file = chance.choice(files)
    contents = bytearray(file.read_bytes())
    place = int(chance.random() * len(contents))
    if flips := chance.random() < 0.5:
        contents[place] ^= 0xFF
    else:
        del contents[place:]
    file.write_bytes(contents)
    return f"{file} was {'flipped' if flips else 'cut'} at byte {place}"


class Chaos:
    """The faults that any job may meet. A kind of job with more is a subclass."""

    launch: Callable[[Sequence[str], Path, int], Job] = staticmethod(Job)

    def __init__(self, workload: Workload, seed: int, cleanup: ExitStack) -> None:
        self.workload, self.chance, self.cleanup = workload, random.Random(seed), cleanup
        # Of the jobs that have ended.
        self.highest_step = 0
        # The faults that are not hiccups, and those of them that were caused on purpose.
        self.blames: list[Event] = []
        self.explained: set[Event] = set()
        self.job = self.start(ENDLESS, ranks=2)

    def start(self, steps: int, ranks: int, out: Path | None = None) -> Job:
        self.cleanup.close()
        job = self.workload.start(steps, ranks, self.flags(), out, self.launch)
        return self.cleanup.enter_context(job)

    def flags(self) -> list[str]:
        """For one start. None of them may change the result."""
        # Hiccup's settings may not change on resume, so it also traps amid the other faults.
        traps = self.workload.hiccup("panic", every=4000)
        return [*FLAGS, *traps, f"--threads={self.chance.randint(1, 2)}"]

    def faults(self) -> list[Callable[[], None]]:
        return [
            self.kill_a_rank,
            self.kill_all_ranks,
            self.freeze_a_rank,
            self.kill_a_replacement,
            self.suspend_the_job,
            self.await_a_trap,
            self.stop_and_resume,
            self.kill_the_supervisor,
            self.damage_a_checkpoint,
        ]

    def move_on(self) -> None:
        """Waits for new steps, since repeated faults at one step end a run by design."""
        self.job.reach(self.highest_step + 1)
        self.job.settle(self.chance.randint(1, 30))

    def take_account(self) -> None:
        log = self.job.log
        self.highest_step = max(self.highest_step, log.highest_step)
        self.blames += [it for it in log.find("fault") if HICCUP not in it.message]
        self.check_order_of_steps()

    def check_order_of_steps(self) -> None:
        """A step follows the one before, or the one that the run says it has gone back to."""
        places = (
            it for it in self.job.log.events if it.event in {"step", "resumed", "rolled_back"}
        )
        for before, after in pairwise(places):
            if after.event == "step" and after.step != before.step + 1:
                raise self.job.failure(f"step {after.step} came after step {before.step}")

    def stop(self, signal: Signals) -> None:
        self.job.stop(signal)
        self.take_account()

    def resume(self, steps: int = ENDLESS) -> int:
        """Gives the step that it resumed from."""
        ranks = self.chance.choice([count for count in (1, 2, 3, 4) if count != self.job.ranks])
        self.job = self.start(steps, ranks, self.job.out)
        return self.job.expect("resumed").step

    def inject(self, ranks: list[int], signal: Signals, kind: str) -> None:
        """Signals ranks, and returns as soon as each has been named and has a new process."""
        job, log = self.job, self.job.log
        since, victims = log.mark(), {rank: log.pids[rank] for rank in ranks}
        for rank in ranks:
            job.signal_rank(rank, signal)
        for rank in ranks:
            self.explained.add(job.expect("fault", since, kind=kind, rank=rank))
        job.wait("replacements", lambda: all(log.pids[rank] != victims[rank] for rank in ranks))

    def kill_a_rank(self) -> None:
        self.inject([self.chance.randrange(self.job.ranks)], SIGKILL, "rank_exit")

    def kill_all_ranks(self) -> None:
        """No rollback need follow: the last step may be the one whose state was verified."""
        self.inject(list(range(self.job.ranks)), SIGKILL, "rank_exit")

    def freeze_a_rank(self) -> None:
        self.inject([self.chance.randrange(self.job.ranks)], SIGSTOP, "rank_silent")

    def kill_a_replacement(self) -> None:
        job, rank = self.job, self.chance.randrange(self.job.ranks)
        since = job.log.mark()
        job.signal_rank(rank, SIGKILL)
        # A replacement is soon ready, so this wait polls often.
        job.wait("a replacement", lambda: job.log.find("rank_started", since), poll=0.001)
        self.explained.add(job.expect("fault", since, kind="rank_exit", rank=rank))
        self.inject([rank], SIGKILL, "rank_exit")

    def suspend_the_job(self) -> None:
        self.job.signal_all(SIGSTOP)
        self.job.wait("every process to stop", lambda: set(self.job.processes().values()) == {"T"})
        time.sleep(self.chance.uniform(1.5, 3) * SILENCE_MS / 1000)
        self.job.signal_all(SIGCONT)

    def await_a_trap(self) -> None:
        self.job.expect("fault", self.job.log.mark(), kind="plugin_trap")

    def stop_and_resume(self) -> None:
        self.stop(self.chance.choice([SIGTERM, SIGINT]))
        if (step := self.resume()) != self.highest_step:
            raise self.job.failure(f"stopped at step {self.highest_step}, but resumed from {step}")

    def kill_the_supervisor(self) -> None:
        self.stop(SIGKILL)
        self.resume()

    def damage_a_checkpoint(self) -> None:
        # There must be a whole one to fall back on.
        self.job.reach(self.job.expect("checkpoint").step + 1)
        self.stop(SIGTERM)
        newest = max((self.job.out / "checkpoints").glob("step-" + "[0-9]" * 8))
        harm = damage(newest, self.chance)
        if (step := self.resume()) >= int(newest.name.removeprefix("step-")):
            raise self.job.failure(f"resumed from step {step}, although {harm}")

    def finish(self) -> str:
        self.stop(SIGTERM)
        self.resume(steps=self.highest_step + 50)
        weights = self.job.finish()
        self.take_account()
        return weights


def run(kind: type[Chaos], workload: Workload, faults: int, seed: int) -> Iterator[Row]:
    with ExitStack() as cleanup:
        chaos = kind(workload, seed, cleanup)
        # Dealt in turn before the shuffle, so that a short run has every kind too.
        plan = list(islice(cycle(chaos.faults()), faults))
        chaos.chance.shuffle(plan)
        chaos.job.expect("checkpoint")
        chaos.move_on()
        for number, fault in enumerate(plan, 1):
            try:
                fault()
                chaos.move_on()
            except Failure as failure:
                raise Failure(f"seed {seed}, fault {number}, {fault.__name__}: {failure}") from None
        weights = chaos.finish()
    measured = f"{faults} of {len(set(plan))} kinds in {chaos.highest_step} steps"
    yield Row(f"faults survived, seed {seed}", measured, "all", True)
    alarms = [fault for fault in chaos.blames if fault not in chaos.explained]
    yield none_of("healthy parts blamed", [f"{fault.kind}: {fault.message}" for fault in alarms])
    yield same_bits([weights], workload.baseline_hash(chaos.highest_step))
