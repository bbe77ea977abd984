"""What a plugin costs in each language: the noise scaffold, as its author would meet it."""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

SOURCES = {"rust": "src/lib.rs", "c": "src/plugin.c", "python": "plugin.py"}
ROUNDS = 5
# One thread loads, and the model is small, so that the transform sets the pace.
TRAINING = [
    *("--plugins", "plugins", "--overwrite", "--device", "cpu", "--threads", "1"),
    *("--set", "loader.threads=1", "--set", "data.train.length=20000", "--set", "train.epochs=1"),
]


@dataclass
class Project:
    trainer: Path
    folder: Path
    source: Path

    def run(self, *words: str) -> tuple[float, str]:
        """The seconds that a command takes, and what it prints."""
        start = time.perf_counter()
        done = subprocess.run(
            [self.trainer, *words], cwd=self.folder, capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(done.stdout + done.stderr)
        return time.perf_counter() - start, done.stdout

    def edit(self, nth: int) -> None:
        """Changes a message, so that the file that is built differs."""
        text, count = re.subn(r"negative\d*\b", f"negative{nth}", self.source.read_text())
        assert count, f"{self.source} has no such message"
        self.source.write_text(text)

    def samples_per_second(self) -> float:
        self.run(*TRAINING)
        summary = json.loads((self.folder / "runs/trainer/summary.json").read_text())
        return float(summary["samples_per_second"])


def first_use(project: Project) -> dict[str, str]:
    building, _ = project.run("plugin", "build")
    _, report = project.run("plugin", "check", "--json", "plugins/noise.wasm")
    [memory] = [it["message"] for it in json.loads(report)["checks"] if it["check"] == "memory"]
    return {
        "File": f"{(project.folder / 'plugins/noise.wasm').stat().st_size / 2**20:.1f} MiB",
        "First build": f"{building:.1f} s",
        "Memory an instance": " ".join(memory.split()[2:4]),
    }


def edit_cycles(project: Project) -> str:
    times = []
    for nth in range(ROUNDS):
        project.edit(nth)
        building, _ = project.run("plugin", "build")
        times.append(building + project.run("plugin", "check", "plugins/noise.wasm")[0])
    return f"{statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainer", type=Path, required=True)
    trainer = parser.parse_args().trainer.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
        os.environ.pop("CARGO_TARGET_DIR", None)
        projects = []
        for language, source in SOURCES.items():
            folder = Path(scratch, language, "noise")
            new = [trainer, "plugin", "new", "transform", folder, "--lang", language]
            subprocess.run([str(word) for word in new], check=True, stdout=subprocess.DEVNULL)
            projects.append(Project(trainer, folder, folder / source))
        columns = [{**first_use(it), "Edit, build and check": edit_cycles(it)} for it in projects]
        rounds = [[it.samples_per_second() for it in projects] for _ in range(ROUNDS)]

    for nth, column in enumerate(columns):
        ratio = statistics.median(speeds[0] / speeds[nth] for speeds in rounds)
        speed = statistics.median(speeds[nth] for speeds in rounds)
        column["Samples a second in training"] = f"{speed:,.0f}"
        column["Time a sample, over Rust's"] = f"{ratio:.1f}"
    print("| | Rust | C | Python |\n|---|---|---|---|")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(column[row] for column in columns)} |")


if __name__ == "__main__":
    main()
