"""The run that every section disturbs: by default the Fashion-MNIST MLP of `bench/mlp.toml`."""

import json
import tempfile
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from compare import find_data

from .job import Job

CONFIG = Path(__file__).parent.parent / "mlp.toml"
# The trainer's default for this config.
MICRO_BATCH = 32
# A length for runs that a signal ends.
ENDLESS = 10**9
TRIAL_STEPS = 400


def toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def training_seconds(job: Job) -> float:
    steps = job.log.find("step")
    return steps[-1].time - steps[0].time


@dataclass(frozen=True)
class Workload:
    trainer: Path
    plugins: Path
    scratch: Path
    config: Path
    # Flags that the result depends on, or that the run needs.
    settings: tuple[str, ...] = ()

    def hiccup(self, does: str, every: int) -> list[str]:
        """Flags that add the hiccup plugin, with one instance a rank on any machine."""
        transforms = tomllib.loads(self.config.read_text())["data"]["train"].get("transforms", [])
        transforms.append({"plugin": "hiccup", "does": does, "every": every})
        return [f"--set=data.train.transforms={toml(transforms)}", "--set=loader.threads=1"]

    def start(
        self,
        steps: int,
        ranks: int,
        flags: Sequence[str] = (),
        out: Path | None = None,
        launch: Callable[[Sequence[str], Path, int], Job] = Job,
    ) -> Job:
        """Starts a new run, or resumes the one in `out`."""
        command = [
            str(self.trainer),
            "--device=cpu",
            f"--config={self.config}",
            f"--plugins={self.plugins}",
            f"--set=train.max_steps={steps}",
            *self.settings,
            *flags,
        ]
        if self.config == CONFIG:
            command.append(f"--set=data.train.path={toml(str(find_data(CONFIG)))}")
        return launch(command, out or Path(tempfile.mkdtemp(dir=self.scratch), "run"), ranks)

    def baseline_hash(self, steps: int) -> str:
        with self.start(steps, ranks=2) as job:
            return job.finish()

    def steps_in(self, seconds: float, ranks: int) -> int:
        """About how many steps a fault-free run takes in that time, by a short trial."""
        with self.start(TRIAL_STEPS, ranks) as job:
            job.finish()
        return round(seconds * TRIAL_STEPS / training_seconds(job))
