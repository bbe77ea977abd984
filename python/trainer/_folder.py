"""What `fit` keeps in a run folder, and whether a call is the run that is there."""

import hashlib
import json
import math
import os
import shutil
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ._capture.writer import CONSTANTS, GRAPH, WEIGHTS
from ._server import COMMAND, SCRIPT
from .errors import ConfigError

IDENTITY = "identity.json"
_AFRESH = "pass overwrite=True to replace it, or choose another `out`"


def in_use(out: Path) -> Path | None:
    """The draft that the folder's run was last started with. The folder may have moved since."""
    with suppress(OSError, KeyError, ValueError):
        config = tomllib.loads((out / "config.toml").read_text())
        draft = out / "fit" / Path(config["model"]["path"]).parent.name
        if (draft / IDENTITY).exists():
            return draft
    return None


@contextmanager
def new_draft(out: Path) -> Iterator[Path]:
    """A folder for this call's files. Those of earlier calls stay until the run has taken these."""
    created = [it for it in (out / "fit", out) if not it.exists()]
    (out / "fit").mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix="", dir=out / "fit"))
    try:
        yield draft
    finally:
        earlier = [it for it in (out / "fit").iterdir() if it != draft and _is_draft(it)]
        for other in earlier if in_use(out) == draft else [draft]:
            shutil.rmtree(other, ignore_errors=True)
        for folder in created:
            with suppress(OSError):
                folder.rmdir()


def _is_draft(folder: Path) -> bool:
    """Other programs write to `fit/` too. Even a call that was killed has written these first."""
    return all(os.access(folder / "data" / it, os.F_OK) for it in (COMMAND, SCRIPT))


def digests_of_model(folder: Path) -> dict[str, str]:
    def digest(name: str) -> str:
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return {"graph": digest(GRAPH), "weights": digest(WEIGHTS) + digest(CONSTANTS)}


def _has_trained(out: Path) -> bool:
    steps = (it.name.rpartition("-")[2] for it in out.glob("checkpoints/*step-*"))
    return (out / "model.safetensors").exists() or any(it.strip("0") for it in steps)


def check_resume(
    out: Path, draft: Path, identity: dict[str, Any], resume: bool | None, overwrite: bool
) -> None:
    """Refuses a call that is not the folder's run, or writes its identity.

    The binary compares the configs.
    """
    earlier = None if overwrite or not _has_trained(out) else in_use(out)
    if earlier:
        was = json.loads((earlier / IDENTITY).read_text())
        if resume is False:
            raise ConfigError(f"{out} holds a run, and resume=False; {_AFRESH}")
        if difference := _difference(was, identity):
            raise ConfigError(f"{out} holds another run: {difference}; {_AFRESH}")
        if was["weights"] != identity["weights"]:
            if _constants(earlier / "model") != _constants(draft / "model"):
                raise ConfigError(
                    f"{out} holds another run: a constant of the model or its loss has changed, "
                    "such as class weights or a tensor that is no parameter or buffer. One that is "
                    "drawn at random needs a seed. Give it the run's values to go on, or "
                    f"{_AFRESH}"
                )
            if not resume:
                raise ConfigError(
                    f"{out} holds a run that began from other weights. If this script only draws "
                    "them at random, or the model has been trained since, pass resume=True to go "
                    "on from the checkpoint. To train these weights, pass overwrite=True or "
                    "another `out`"
                )
            shutil.rmtree(draft / "model")
            shutil.copytree(earlier / "model", draft / "model", copy_function=_link_or_copy)
        identity = identity | {"weights": was["weights"]}
    (draft / IDENTITY).write_text(json.dumps(identity))


def _constants(model: Path) -> bytes:
    """Those that the graphs read. Before them lie the first values of large integer buffers."""
    contents, stored = json.loads((model / GRAPH).read_text()), (model / CONSTANTS).read_bytes()
    graphs = contents["train"] + contents["evaluate"] + contents["losses"]
    offsets = (it["constant"][2] for graph in graphs for it in graph["nodes"] if "constant" in it)
    return stored[min(offsets, default=len(stored)) :]


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _difference(was: dict[str, Any], now: dict[str, Any]) -> str | None:
    for name in was["sets"].keys() & now["sets"].keys():
        (length, samples), (own_length, own_samples) = was["sets"][name], now["sets"][name]
        what = "the dataset" if name == "train" else "eval_data"
        if length != own_length:
            return f"{what} had {length} samples, and now has {own_length}"
        for index, digest in samples.items():
            if own_samples.get(index, digest) != digest:
                return f"sample {index} of {what} has changed"
    if was["graph"] != now["graph"]:
        return "the model or its loss computes something else"
    if None not in (losses := (was["loss"], now["loss"])) and not math.isclose(
        *losses, rel_tol=1e-5
    ):
        return "the loss gives other values"
    return None


def graph_in(out: Path) -> str | None:
    """The digest of the graph that the folder's run has finished with."""
    draft = in_use(out) if (out / "model.safetensors").exists() else None
    return json.loads((draft / IDENTITY).read_text())["graph"] if draft else None
