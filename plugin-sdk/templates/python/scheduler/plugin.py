"""Lowers every learning rate after each evaluation whose loss is not a new best."""

import json
import math
from dataclasses import dataclass
from typing import Annotated

from trainer_sdk import ConfigError, Evaluation, Group, Progress, Scheduler


@dataclass
class Backoff(Scheduler):
    factor: Annotated[float, "What the learning rates are multiplied by."] = 0.5

    def open(self, groups: list[Group]) -> None:
        if not 0 < self.factor <= 1:
            raise ConfigError("factor", f"{self.factor} is not in (0, 1]")
        self.groups = groups
        self.scale, self.best = 1.0, math.inf

    def decide(self, progress: Progress) -> list[float]:
        return [group.rate * self.scale for group in self.groups]

    def observe(self, evaluation: Evaluation) -> None:
        loss = evaluation.figure("loss").value
        if loss < self.best:
            self.best = loss
        else:
            self.scale *= self.factor

    def save(self) -> bytes:
        return json.dumps([self.scale, self.best]).encode()

    def restore(self, state: bytes) -> None:
        self.scale, self.best = json.loads(state)
