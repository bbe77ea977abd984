"""Squared hinge loss: each wrong class adds loss for scoring within a margin of the right one."""

from dataclasses import dataclass
from typing import Annotated

from trainer_sdk import (
    NO_CLASS,
    Batch,
    ConfigError,
    Description,
    Gradient,
    LossValue,
    SandboxLoss,
    Tensor,
)


@dataclass
class SquaredHinge(SandboxLoss):
    margin: Annotated[float, "The lead that the right class should have."] = 1.0

    def open(self, data: Description) -> None:
        if self.margin < 0:
            raise ConfigError("margin", "it cannot be negative")
        if not data.field("target").classes:
            raise ValueError("this loss needs a `target` with classes")

    def compute(self, batch: Batch, want_gradients: bool) -> LossValue:
        loss, count, grads = 0.0, 0, []
        for scores, target in zip(batch["output"].tolist(), batch["target"].values, strict=True):
            grad = [0.0] * len(scores)
            if target != NO_CLASS:
                hinges = [max(self.margin + score - scores[target], 0.0) for score in scores]
                hinges[target] = 0.0
                loss += sum(hinge * hinge for hinge in hinges)
                count += 1
                grad = [2 * hinge for hinge in hinges]
                grad[target] = -sum(grad)
            grads.append(grad)
        gradients = [Gradient("loss", "output", Tensor.float32(grads))] if want_gradients else []
        return LossValue({"loss": loss, "count": count}, gradients)
