"""The config that `fit` writes: the user's tables, and those for the model and the data."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._capture.cutting import Cut
from ._capture.whole import Captured
from .errors import CaptureError, ConfigError

_DEFAULT_BATCH = 32


def _plain(value: Any, key: str = "") -> Any:
    """As TOML can hold it. Paths start from the script's folder, and not from the config's."""
    if isinstance(value, Mapping):
        return {name: _plain(it, name) for name, it in value.items() if it is not None}
    if isinstance(value, list | tuple):
        return [_plain(it, key) for it in value]
    if isinstance(value, str | os.PathLike) and key in ("path", "read", "weights"):
        text = os.fspath(value)
        return text if text.startswith(("hf:", "~/")) else str(Path(text).absolute())
    return value.tolist() if hasattr(value, "tolist") else copy.copy(value)


class Settings:
    def __init__(self, config: Mapping[str, Any] | None, has_loss: bool) -> None:
        self.tables: dict[str, Any] = _plain(config or {})
        for name in ("model", "train", "optimizer", "limits"):
            if not isinstance(self.tables.setdefault(name, {}), dict):
                raise ConfigError(f"config: `{name}` must be a dictionary")
        if "data" in self.tables or {"plugin", "path"} & self.tables["model"].keys():
            raise ConfigError("config: the model and the data are arguments of `fit`")
        if has_loss and "loss" in self.tables:
            raise ConfigError("config: it has a `loss`, and so does the call; give one")
        self.train = self.tables["train"]
        self.train.setdefault("batch", _DEFAULT_BATCH)
        if "max_steps" not in self.train:
            self.train.setdefault("epochs", 1)
        self.tables["optimizer"] = self.tables["optimizer"] or {"kind": "adamw", "lr": 1e-3}
        for key in ("batch", "micro_batch"):
            if not isinstance(size := self.train.get(key, 1), int) or size < 1:
                raise ConfigError(
                    f"config: train.{key} must be a whole number from 1, and is {size!r}"
                )

    @property
    def micro_batch(self) -> int:
        """As the binary has it on a CPU."""
        batch: int = self.train["batch"]
        wanted: int = self.train.get("micro_batch", max(-(-batch // 8), 32))
        return min(wanted, batch)

    @property
    def cuts_by_default(self) -> bool:
        return "micro_batch" not in self.train and self.micro_batch < self.train["batch"]

    @property
    def moving_copies(self) -> list[str]:
        """The binary checks the rest of the setting."""
        averages = self.tables["model"].get("moving_averages", [])
        if not isinstance(averages, list) or not all(
            isinstance(it, dict) and isinstance(it.get("copy"), str) for it in averages
        ):
            raise ConfigError(
                "config: model.moving_averages must be a list of dictionaries, "
                "each with `of`, `copy` and `decay`"
            )
        return [it["copy"].rstrip(".") for it in averages]

    def sizes_of_micro_batches(self, length: int) -> set[int]:
        sizes = set()
        for batch in {min(self.train["batch"], length), length % self.train["batch"]} - {0}:
            parts = -(-batch // self.micro_batch)
            sizes |= {batch // parts, -(-batch // parts)}
        return sizes

    def complete(self, captured: Captured, draft: Path, has_eval: bool) -> dict[str, Any]:
        tables, (model, data) = self.tables, (str(draft / name) for name in ("model", "data"))
        tables["model"] |= {"plugin": "torch", "path": model}
        tables["data"] = {
            name: {"plugin": "python", "path": data, "set": name}
            for name in ["train", "eval"][: 1 + has_eval]
        }
        own = (
            {"plugin": "python", "path": data}
            if captured.loss_problem
            else {"plugin": "torch", "path": model}
        )
        tables.setdefault("loss", own)
        if captured.classes and has_eval:
            tables.setdefault(
                "metrics", [{"plugin": "classification", "top_k": [], "accuracy": True}]
            )
        if (
            captured.cut == Cut.WHOLE
            and self.train.setdefault("micro_batch", self.train["batch"]) < self.train["batch"]
        ):
            raise CaptureError(
                f"a batch cannot be cut, so leave out train.micro_batch:\n  {captured.reason}"
            )
        return tables
