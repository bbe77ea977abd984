"""BYOL on SegFormer: memory with the profiler on, and a head on its encoder or on a random one."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from compare import mebibytes, row
from measure import job_bytes, process_tree

NAME = "byol-segformer"


def run(trainer: Path, script: Path, out: Path, *flags: str) -> tuple[float, list[int]]:
    """Gives its seconds, and at each second of training the memory of all the job's processes."""
    words = [sys.executable, str(script), f"--out={out}", "--ranks=2", "--device=cpu", *flags]
    package = {"TRAINER": str(trainer), "PYTHONPATH": str(script.parents[2] / "python")}
    start, memory = time.monotonic(), []
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, env=os.environ | package) as process:
        while process.poll() is None:
            time.sleep(1)
            with suppress(OSError, ValueError):
                status = json.loads((out / "status.json").read_text())
                if 0 < status["step"] < status["planned_steps"]:
                    memory.append(job_bytes(list(process_tree(status["supervisor"]["pid"]))))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, words)
    return time.monotonic() - start, memory


def compare(trainer: Path, example: Path, folder: Path) -> None:
    first = folder / "byol"
    pretraining, memory = run(trainer, example / "pretrain.py", first, "--profile")
    quarters = (memory[len(memory) * nth // 4 : len(memory) * (nth + 1) // 4] for nth in range(4))
    peaks = ", ".join(mebibytes(max(it)) for it in quarters)
    trace = mebibytes((first / "trace.json").stat().st_size)
    row(NAME, "peak memory by quarter", f"{peaks} in {pretraining:.1f} s", f"a trace of {trace}")

    cells = []
    for name, flags in {"pretrained": [f"--encoder={first / 'encoder'}"], "random": []}.items():
        seconds, _ = run(trainer, example / "segment.py", folder / name, *flags)
        figures = json.loads((folder / name / "summary.json").read_text())["eval"]
        cells.append(f"{figures['mean_iou']:.4g} in {seconds:.1f} s, {name}")
    row(NAME, "mean_iou", *cells)
