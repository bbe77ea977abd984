"""Whole steps in bf16, in turn with eager and compiled PyTorch."""

import os
import random
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from signal import SIGCONT, SIGSTOP
from statistics import median

from compare import CORES, Bench, data_flags, peak, ratios, speed, spread
from faults.events import Event
from faults.job import Failure, Job
from stretch import MIN_STEPS, WARM_SECONDS, Side, Stretch
from theirs import Twin, serving

from . import idx
from .stage import TRAINER, Record, Stage, require, require_no_fault

# With PyTorch's mode of compiling for each. The MLP's step is so short that CUDA graphs decide it.
MODELS = {"resnet50": "default", "gpt2": "default", "mlp": "reduce-overhead"}
COMPILING_SECONDS = 130
ROUNDS, SECONDS = 3, 1.5
SAMPLES, CLASSES = 60_000, 10


class Peer:
    """A twin, which starts, compiles and warms up in the background."""

    def __init__(self, stage: Stage, pool: ThreadPoolExecutor, model: str, *flags: str) -> None:
        self.life = ExitStack()
        # Beside stand-ins it is on the CPU, where generating code would show nothing more.
        device = ["--compile-backend=eager"] if stage.is_stand_in else ["--device=cuda"]
        arguments = [str(stage.config(model)), *device, "--precision=bf16", *flags]
        self.twin: Twin = self.life.enter_context(serving("train_twin.py", *arguments))
        self.is_warm: Future[Stretch] = pool.submit(self.stretch, 0.1)

    def stretch(self, seconds: float) -> Stretch:
        speed = self.twin.ask("speed", seconds=seconds, threads=CORES)
        return Stretch(speed, int(self.twin.ask("release")))

    def await_ready(self, deadline: float) -> None:
        """One that is not ready by then is ended, so that it takes no time from the others."""
        try:
            self.is_warm.result(max(0, deadline - time.monotonic()))
        except (TimeoutError, SystemExit) as error:
            self.life.close()
            is_late = isinstance(error, TimeoutError)
            raise Failure("it was not ready in time" if is_late else "see the log") from None


def our_side(job: Job, peer: Peer, free_before: float) -> Side:
    """The run is suspended between its turns. Its memory is all that the card has lost to it."""

    def stretch(seconds: float) -> Stretch:
        since = job.log.mark()
        job.signal_all(SIGCONT)

        def timed() -> list[Event] | None:
            require_no_fault(job)
            steps = job.log.find("step", since)
            warm = [it for it in steps if it.time >= steps[0].time + WARM_SECONDS]
            return (
                warm if len(warm) > MIN_STEPS and warm[-1].time >= warm[0].time + seconds else None
            )

        first, *steps = job.wait("enough steps", timed, poll=0.1)
        job.signal_all(SIGSTOP)
        rate = sum(step.samples for step in steps) / (steps[-1].time - first.time)
        return Stretch(rate, int(free_before - peer.twin.ask("free_memory")))

    return stretch


def compare(stage: Stage, model: str, peers: dict[str, Peer], record: Record) -> None:
    bench = Bench(Path(TRAINER), *((1, 0.1) if stage.is_stand_in else (ROUNDS, SECONDS)))
    config, eager = stage.config(model), peers["eager"]
    flags = ["--device=cuda", "--set=train.precision=bf16", "--set=train.max_steps=1000000000"]
    free = eager.twin.ask("free_memory")
    with stage.train(config, model, *flags, *data_flags(config)) as job:
        sides = [our_side(job, eager, free), *(peer.stretch for peer in peers.values())]
        ours, *theirs = bench.take_turns(*sides)
    steps, parameters = job.log.find("step"), int(eager.twin.ask("parameters"))
    record |= {"parameters": parameters, "first_loss": steps[0].loss, "last_loss": steps[-1].loss}
    counted = [line.text for line in job.lines if line.text.startswith(f"{parameters} parameters")]
    require(counted, f"PyTorch's model has {parameters} parameters, and ours has not")

    timings = {"trainer": {"samples_per_second": speed(ours), "peak_bytes": peak(ours)}}
    remarks = []
    for name, runs in zip(peers, theirs, strict=True):
        each = ratios(ours, runs)
        timings[name] = {"samples_per_second": speed(runs), "peak_bytes": peak(runs)}
        timings[name] |= {"ratio": median(each), "least_ratio": min(each), "most_ratio": max(each)}
        remarks.append(f"{spread(each)} of {name}")
    record |= {"timings": timings, "remark": ", ".join(remarks)}


def run(stage: Stage) -> None:
    chance = random.Random(0)
    labels = bytes(chance.choices(range(CLASSES), k=SAMPLES))
    idx.write(stage.scratch, "train", chance.randbytes(SAMPLES * idx.SIDE**2), labels, level=0)
    os.environ["FASHION_MNIST_DIR"] = str(stage.scratch)

    deadline = time.monotonic() + COMPILING_SECONDS * (5 if stage.is_stand_in else 1)
    # The eager ones warm up in turn, since all six at once might not fit the card.
    in_turn, at_once = ThreadPoolExecutor(1), ThreadPoolExecutor(len(MODELS))
    peers = {
        model: {
            "eager": Peer(stage, in_turn, model),
            "compiled": Peer(stage, at_once, model, f"--compile-mode={mode}"),
        }
        for model, mode in MODELS.items()
    }
    # All first, since one that compiles would slow whatever is timed beside it.
    for model, own in peers.items():
        for name in list(own):
            with stage.check(f"PyTorch runs {model}, {name}"):
                peer = own.pop(name)
                peer.await_ready(deadline)
                own[name] = peer
    for model, own in peers.items():
        with stage.check(model) as record:
            require("eager" in own, "there is nothing to compare with")
            compare(stage, model, own, record)
        for peer in own.values():
            peer.life.close()
