"""How often the model is sure of its answer, and how often it is right when it is."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, TypedDict

from trainer_sdk import NO_CLASS, Batch, ConfigError, Description, Figure, Metric


class Record(TypedDict):
    labelled: bool
    covered: bool
    correct: bool


@dataclass
class Coverage(Metric[Record, Counter[str]]):
    threshold: Annotated[float, "The least top probability of a covered sample."] = 0.5

    def open(self, data: Description) -> None:
        if not 0 <= self.threshold <= 1:
            raise ConfigError("threshold", f"{self.threshold} is not in [0, 1]")

    def records(self, batch: Batch) -> list[Record]:
        # Samples to predict may have no target.
        targets = batch["target"].tolist() if "target" in batch else [NO_CLASS] * batch.size
        return list(map(self.record, batch["output"].tolist(), targets))

    def record(self, scores: list[float], target: int) -> Record:
        top = max(scores)
        probability = 1 / sum(math.exp(score - top) for score in scores)
        return Record(
            labelled=target != NO_CLASS,
            covered=probability >= self.threshold,
            correct=scores.index(top) == target,
        )

    def tally(self) -> Counter[str]:
        return Counter()

    def fold(self, tally: Counter[str], record: Record) -> None:
        if not record["labelled"]:
            return
        tally["samples"] += 1
        tally["covered"] += record["covered"]
        tally["correct"] += record["covered"] and record["correct"]

    def finish(self, tally: Counter[str]) -> list[Figure]:
        return [
            Figure("coverage", tally["covered"] / max(tally["samples"], 1), "when_higher"),
            Figure("covered_accuracy", tally["correct"] / max(tally["covered"], 1), "when_higher"),
        ]
