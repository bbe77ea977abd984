"""A stage's process, and the stages that `trainer` does most of itself."""

import faulthandler
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from . import faults, speed, train
from .stage import TRAINER, Stage, require

LARGE = ["resnet50", "gpt2"]


def doctor(stage: Stage, part: str) -> None:
    timeout = "120s" if stage.is_stand_in else "20s"
    command = [TRAINER, "doctor", "--device=cuda", f"--only={part}", f"--timeout={timeout}"]
    seed = int.from_bytes(os.urandom(3))
    command.append(f"--seed={seed}")
    print("$", *command, flush=True)
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or []:
            print(line, end="", flush=True)
            if "check" in (record := json.loads(line)):
                stage.send(record)
    # The status of a failed check, which has its own record.
    require(process.returncode in (0, 3), f"the doctor ended with status {process.returncode}")


def survey(stage: Stage) -> None:
    print(json.dumps(stage.machine, indent=1), flush=True)
    if shutil.which("nvidia-smi"):
        subprocess.run(["nvidia-smi"], check=False)
    with stage.check("libraries") as record:
        found = stage.machine["libraries"].items()
        errors = [f"{name}: {it['error']}" for name, it in found if "error" in it]
        require(not errors, "; ".join(errors))
        record["remark"] = ", ".join(f"{name} {it['version']}" for name, it in found)
    doctor(stage, "peaks")


def operations(stage: Stage) -> None:
    doctor(stage, "operations")


def profile(stage: Stage) -> None:
    for name in LARGE:
        with stage.check(name) as record:
            command = [TRAINER, "gpu-plan", f"--config={stage.config(name)}", "--time", "--json"]
            command += stage.settings
            print("$", *command, flush=True)
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            print(done.stderr, flush=True)
            require(done.returncode == 0, f"status {done.returncode}: {done.stderr.strip()}")
            timings = record["timings"] = json.loads(done.stdout)
            record["launches_listed"] = len(timings["costliest"])
            record["remark"] = f"{timings['total_ms']:.1f} ms, one launch at a time"


def main() -> None:
    name, machine, scratch, is_stand_in, channel, seconds, settings = json.loads(sys.argv[1])
    # So that the log of a stage that hangs says where.
    faulthandler.dump_traceback_later(max(seconds - 1, 0.1))
    os.set_inheritable(channel, False)
    run = {
        "survey": survey,
        "operations": operations,
        "train": train.run,
        "faults": faults.run,
        "speed": speed.run,
        "profile": profile,
    }[name]
    run(Stage(machine, Path(scratch), is_stand_in, os.fdopen(channel, "w"), settings))


if __name__ == "__main__":
    main()
