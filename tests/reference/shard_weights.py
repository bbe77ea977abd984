"""Saves a file's weights as transformers shards them, in the folder DTYPE.

Usage: shard_weights.py FILE DTYPE. The same values in float32 go to DTYPE.wide.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

file, dtype = sys.argv[1:]
weights = {name: value.to(getattr(torch, dtype)) for name, value in load_file(file).items()}
places = {name: f"model-{1 + nth % 2}.safetensors" for nth, name in enumerate(weights)}
folder = Path(dtype)
folder.mkdir()
for shard in set(places.values()):
    save_file({name: weights[name] for name in weights if places[name] == shard}, folder / shard)
index = {
    "metadata": {"total_size": sum(it.nbytes for it in weights.values())},
    "weight_map": places,
}
(folder / "model.safetensors.index.json").write_text(json.dumps(index))
save_file({name: value.float() for name, value in weights.items()}, f"{dtype}.wide")
