"""How a collated batch reaches the model, and what is made of the model's result."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ._batches import Tree, leaves_of, tensors_of, with_tensors
from .errors import ConfigError

TARGET_KEYS = ("labels", "label", "target")


@dataclass(frozen=True)
class Convention:
    """A batch is first given names: `input` and `target`, or the keys of a dictionary."""

    # The dictionary's keys that are kept, each with its name. For items that are none, it is empty.
    names: dict[str, str]
    # The model's argument for a dictionary's target.
    target_argument: str | None
    # Whether the model gets the target, and returns the loss.
    has_own_loss: bool

    @classmethod
    def find(cls, model: torch.nn.Module, batch: Tree, has_own_loss: bool) -> "Convention":
        if not isinstance(batch, Mapping):
            return cls({}, None, has_own_loss)
        arguments = inspect.signature(model.forward).parameters
        target = next((key for key in TARGET_KEYS if key in batch), None)

        def is_kept(key: str) -> bool:
            leaves = leaves_of(batch[key]).values()
            return (
                key in arguments or key == target or not all(isinstance(it, str) for it in leaves)
            )

        names = {key: key for key in batch if is_kept(key)}
        if target != "target" and names.pop("target", None):
            if "target" in arguments or any(it.kind is it.VAR_KEYWORD for it in arguments.values()):
                # Longer than any key, so that it is free.
                names["target"] = "_" * max(map(len, names)) + "target"
            if not has_own_loss and target in arguments and "target" not in arguments:
                raise ConfigError(
                    f"dataset: an item has both `{target}` and `target`, and the model takes "
                    f"`{target}`, so either could be the loss's target; "
                    "give items as `(input, target)`, or leave one out"
                )
        if target:
            names[target] = "target"
        # Hugging Face's datasets say `label`, and its models `labels`.
        is_renamed = target not in arguments and "labels" in arguments
        return cls(names, "labels" if target and is_renamed else target, has_own_loss)

    def name(self, batch: Tree) -> dict[str, Tree]:
        batch = with_tensors(batch)
        if self.names:
            return {name: batch[key] for key, name in self.names.items()}
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            return {"input": batch}
        return {"input": batch[0] if len(batch) == 2 else tuple(batch[:-1]), "target": batch[-1]}

    def call(self, model: torch.nn.Module, batch: dict[str, Tree]) -> Tree:
        passes_target = self.has_own_loss and "target" in batch
        if self.names:
            keywords = {key: batch[name] for key, name in self.names.items() if name != "target"}
            if passes_target:
                keywords[str(self.target_argument)] = batch["target"]
            return model(**keywords)
        given, target = batch["input"], [batch["target"]] if passes_target else []
        parameters = list(inspect.signature(model.forward).parameters.values())
        needed = sum(
            it.default is it.empty and it.kind is it.POSITIONAL_OR_KEYWORD for it in parameters
        )
        if isinstance(given, Mapping) and not _takes_whole(parameters, given):
            has_labels = any(it.name == "labels" for it in parameters)
            return model(**given, **{"labels" if has_labels else "target": it for it in target})
        # `forward(self, pair)` takes a sequence as it is.
        is_spread = isinstance(given, list | tuple) and not len(parameters) == needed == 1 + len(
            target
        )
        arguments = list(given) if is_spread else [given]
        if target and any(it.name == "labels" for it in parameters):
            return model(*arguments, labels=target[0])
        return model(*arguments, *target)


def _takes_whole(parameters: list[inspect.Parameter], given: Mapping[str, Any]) -> bool:
    first = parameters[0] if parameters else None
    is_needed = first and first.default is first.empty and first.kind is first.POSITIONAL_OR_KEYWORD
    return bool(is_needed and first and first.name not in given)


def own_loss(result: Tree) -> torch.Tensor:
    if isinstance(result, Mapping):
        found = result.get("loss")
    else:
        found = getattr(result, "loss", result[0] if isinstance(result, list | tuple) else result)
    if not isinstance(found, torch.Tensor) or found.dim() > 1:
        raise ConfigError(
            "the model returns no loss: pass `loss=`, "
            "or give each item the labels that the model takes"
        )
    return found


def outputs_of(result: Tree, loss: torch.Tensor | None) -> dict[str, torch.Tensor]:
    """The logits, or else the first tensor, are `output`, which metrics read."""
    tensors = {path: it for path, it in tensors_of(result).items() if it is not loss}
    paths = sorted(tensors, key=lambda path: path != "logits")
    return {f"output.{path}" if nth else "output": tensors[path] for nth, path in enumerate(paths)}
