"""Whole runs on real data: as accurate as on the CPU, and twice with the same bits."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from .stage import KIT, Record, Stage, require, require_no_fault, summary

# Rounding sends a run its own way, much as another seed would.
MARGIN = 0.03


class Workload(NamedTuple):
    config: Path
    flags: list[str]
    precisions: list[str]
    # Below this the CPU has not learnt either, and a comparison would say nothing.
    least_accuracy: float


def workloads(is_small: bool) -> dict[str, Workload]:
    digits, fashion = KIT / "examples/digits.toml", KIT / "examples/fashion-cnn.toml"
    images = json.dumps(str(KIT / "fashion-mnist"), ensure_ascii=False)
    paths = [f"--set=data.{name}.path={images}" for name in ("train", "eval")]
    if not is_small:
        return {
            "digits": Workload(digits, [], ["f32"], 0.95),
            "fashion-mnist": Workload(fashion, paths, ["f32", "bf16"], 0.8),
        }
    small = "model.channels=[2] model.hidden=[16] model.dropout=0 train.epochs=1 train.batch=32"
    small += " train.max_steps=16 optimizer.lr=0.01 scheduler={plugin='constant'}"
    return {
        "digits": Workload(
            digits, ["--set=train.epochs=2", "--set=model.hidden=[32]"], ["f32"], 0.7
        ),
        "fashion-mnist": Workload(
            fashion, [*paths, *(f"--set={it}" for it in small.split())], ["bf16"], 0.3
        ),
    }


def finish(stage: Stage, workload: Workload, out: str, *flags: str) -> Record:
    with stage.train(workload.config, out, *workload.flags, *flags) as job:
        job.finish()
        require_no_fault(job)
        return summary(job)


def fit(stage: Stage) -> tuple[float, float]:
    """The accuracy that the run reports, and that which PyTorch then finds."""
    script, epochs = Path(__file__).with_name("fit_digits.py"), "1" if stage.is_stand_in else "5"
    command = [sys.executable, "-P", script, KIT / "examples/digits", stage.scratch / "fit", epochs]
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    print(done.stdout, done.stderr, flush=True)
    require(done.returncode == 0, done.stderr.strip().rpartition("\n")[2])
    reported, found = map(float, done.stdout.split()[-2:])
    return reported, found


def run(stage: Stage) -> None:
    with ThreadPoolExecutor() as pool:
        fitted = pool.submit(fit, stage)
        run_configs(stage)
        with stage.check("trainer.fit, to PyTorch's accuracy") as record:
            reported, found = fitted.result()
            remark = f"{reported:.4f}, and in PyTorch {found:.4f}"
            record |= {"accuracy": reported, "remark": remark}
            require(found >= 0.8 and abs(reported - found) < 0.01, remark)


def run_configs(stage: Stage) -> None:
    for name, workload in workloads(stage.is_stand_in).items():
        # Side by side, since starting takes most of their time.
        with ThreadPoolExecutor() as pool:
            on_cpu = pool.submit(finish, stage, workload, f"{name}-cpu", "--device=cpu")
            for precision in workload.precisions:
                flags = ["--device=cuda", f"--set=train.precision={precision}"]
                outs = [f"{name}-{precision}-{nth}" for nth in (1, 2)]
                first, second = (pool.submit(finish, stage, workload, it, *flags) for it in outs)
                flags.append("--set=train.recompute=true")
                third = pool.submit(finish, stage, workload, f"{name}-{precision}-3", *flags)
                with stage.check(f"{name} in {precision}, to the CPU's accuracy") as record:
                    gpu, cpu = (it.result()["eval"]["accuracy"] for it in (first, on_cpu))
                    remark = f"{gpu:.4f}, and on the CPU {cpu:.4f}"
                    record |= {"accuracy": gpu, "accuracy_on_cpu": cpu, "remark": remark}
                    require(cpu >= workload.least_accuracy and gpu >= cpu - MARGIN, remark)
                for how, again in ("twice", second), ("recomputed", third):
                    with stage.check(f"{name} in {precision}, {how}") as record:
                        one, other = (it.result()["weights_sha256"] for it in (first, again))
                        require(one == other, f"the weights differ: {one} and {other}")
                        record |= {"weights_sha256": one, "remark": "the same bits"}
