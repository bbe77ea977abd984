"""What `trainer export --format hf` needs of a model from transformers."""

import inspect
import json
import sys
from pathlib import Path
from typing import Any

import torch


def save(model: torch.nn.Module, holders: list[Any], folder: Path) -> None:
    """Its config, and the tokenizer if the `holders` have exactly one between them."""
    transformers = sys.modules.get("transformers")
    if not transformers or not isinstance(model, transformers.PreTrainedModel):
        return
    folder.mkdir()
    config = json.loads(model.config.to_json_string())
    config |= {"architectures": [type(model).__name__], "_name_or_path": model.name_or_path}
    (folder / "config.json").write_text(json.dumps(config))
    if generation := getattr(model, "generation_config", None):
        generation.to_json_file(folder / "generation_config.json")
    held = (it for holder in holders for it in _held_by(holder))
    found = {id(it): it for it in held if isinstance(it, transformers.PreTrainedTokenizerBase)}
    if len(found) == 1:
        found.popitem()[1].save_pretrained(folder)


def _held_by(holder: Any) -> list[Any]:
    if not inspect.isfunction(holder):
        return list(getattr(holder, "__dict__", {}).values())
    named = inspect.getclosurevars(holder)
    return [*named.nonlocals.values(), *named.globals.values()]
