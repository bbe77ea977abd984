"""Four kinds of plugin. Each is correct, but for the mistake that `mistake` names."""

import json
import math
from dataclasses import dataclass
from typing import Literal, TypedDict

from trainer_sdk import (
    NO_CLASS,
    Batch,
    Description,
    Epoch,
    EpochPlan,
    Figure,
    Gradient,
    Key,
    LossValue,
    Metric,
    Sample,
    Sampler,
    SandboxLoss,
    Tensor,
    Transform,
)


@dataclass
class CrossEntropy(SandboxLoss):
    # ignored-as-last-class: -100 is raised to -1, which Python takes for the last class.
    # log-of-softmax: log(softmax(x)) fails once the target's probability underflows.
    mistake: Literal["ignored-as-last-class", "log-of-softmax"] | None = None

    def open(self, data: Description) -> None:
        target = data.field("target")
        if target.shape or not target.classes:
            raise ValueError("`target` must hold one class a sample")

    def compute(self, batch: Batch, want_gradients: bool) -> LossValue:
        loss, count, grads = 0.0, 0, []
        for logits, target in zip(batch["output"].tolist(), batch["target"].values, strict=True):
            if self.mistake == "ignored-as-last-class":
                target = max(target, -1)
            grad = [0.0] * len(logits)
            if target != NO_CLASS:
                top = max(logits)
                log_sum = top + math.log(sum(math.exp(logit - top) for logit in logits))
                grad = [math.exp(logit - log_sum) for logit in logits]
                if self.mistake == "log-of-softmax":
                    loss -= math.log(Tensor.float32(grad).values[target])
                else:
                    loss += log_sum - logits[target]
                grad[target] -= 1
                count += 1
            grads.append(grad)
        gradients = [Gradient("loss", "output", Tensor.float32(grads))] if want_gradients else []
        return LossValue({"loss": loss, "count": count}, gradients)


class Record(TypedDict):
    predicted: int
    target: int


Hits = dict[int, list[bool]]


@dataclass
class MacroRecall(Metric[Record, Hits]):
    # shared-tally: every tally is one dict, as with a mutable default argument.
    # keeps-last: `=` stands in for `append`, so each class keeps only its last sample.
    mistake: Literal["shared-tally", "keeps-last"] | None = None

    def open(self, data: Description) -> None:
        self.shared: Hits = {}

    def records(self, batch: Batch) -> list[Record]:
        targets = batch["target"].tolist() if "target" in batch else [NO_CLASS] * batch.size
        return [
            Record(predicted=logits.index(max(logits)), target=target)
            for logits, target in zip(batch["output"].tolist(), targets, strict=True)
        ]

    def tally(self) -> Hits:
        return self.shared if self.mistake == "shared-tally" else {}

    def fold(self, tally: Hits, record: Record) -> None:
        target = record["target"]
        if self.mistake == "keeps-last":
            tally.pop(target, None)
        if target != NO_CLASS:
            tally.setdefault(target, []).append(record["predicted"] == target)

    def finish(self, tally: Hits) -> list[Figure]:
        recalls = [sum(hits) / len(hits) for hits in tally.values()]
        return [Figure("macro_recall", math.fsum(recalls) / max(len(recalls), 1), "when_higher")]


@dataclass
class LeastSeen(Sampler):
    """Each epoch takes the three quarters of the set that have been seen least."""

    # keys-become-strings: JSON turns the keys of the counts into strings, and they stay so.
    # order-not-saved: a resume within an epoch goes on in the set's own order.
    mistake: Literal["keys-become-strings", "order-not-saved"] | None = None

    def open(self, data: Description) -> None:
        self.seen: dict[int, int] = {}
        self.order = list(range(data.length))

    def prepare(self, epoch: Epoch) -> EpochPlan:
        order = list(range(epoch.dataset_length))
        epoch.key.stream().shuffle(order)
        order.sort(key=lambda index: self.seen.get(index, 0))
        self.order = order[: math.ceil(0.75 * len(order))]
        for index in self.order:
            self.seen[index] = self.seen.get(index, 0) + 1
        return EpochPlan(len(self.order), distinct=True)

    def index(self, epoch: Epoch, position: int) -> int:
        return self.order[position]

    def save(self) -> bytes:
        order = None if self.mistake == "order-not-saved" else self.order
        return json.dumps([self.seen, order]).encode()

    def restore(self, state: bytes) -> None:
        self.seen, order = json.loads(state)
        self.order = order or self.order
        if self.mistake != "keys-become-strings":
            self.seen = {int(index): count for index, count in self.seen.items()}


@dataclass
class Collate(Transform):
    # sorts-inputs-only: the inputs are sorted by length, as for packing, and the targets are not.
    # pads-with-zero: targets are padded as the inputs are, and not with -100.
    mistake: Literal["sorts-inputs-only", "pads-with-zero"] | None = None

    def collate(self, samples: list[Sample], key: Key) -> Batch:
        batch = Batch(len(samples))
        for name in samples[0].tensors:
            rows = [sample[name].tolist() for sample in samples]
            if name == "input" and self.mistake == "sorts-inputs-only":
                rows.sort(key=len, reverse=True)
            padding = NO_CLASS if name == "target" and self.mistake != "pads-with-zero" else 0
            width = max(map(len, rows))
            batch[name] = Tensor.int64([row + [padding] * (width - len(row)) for row in rows])
            batch[f"{name}.lengths"] = Tensor.int64([[len(row)] for row in rows])
        return batch
