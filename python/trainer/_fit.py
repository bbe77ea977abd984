"""`trainer.fit`."""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tomli_w
import torch
from safetensors import safe_open

from . import _folder, _job
from ._capture import copies, whole
from ._capture.cutting import Cut
from ._prepare import Data, prepare
from ._settings import Settings
from .errors import ConfigError, TrainerError


@dataclass(frozen=True)
class Run:
    """A finished run."""

    path: Path
    """Its folder."""
    summary: dict[str, Any]
    """Its `summary.json`."""


def fit(
    model: torch.nn.Module,
    dataset: Any,
    *,
    eval_data: Any = None,
    loss: Callable[[Any, Any], torch.Tensor] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    ranks: int = 1,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    resume: bool | None = None,
    overwrite: bool = False,
    plugins: Sequence[str | os.PathLike[str]] = (),
    profile: bool = False,
    fixed_copies: Sequence[str] = (),
) -> Run:
    """Trains the model, and leaves the weights in it. The same call again resumes.

    Args:
        model: It is captured, and checked against PyTorch, before training.
        dataset: Anything with a length and indices. Its items are `(input, target)`, or
            dictionaries whose keys are the model's arguments.
        eval_data: The same, to evaluate on.
        loss: A function of the output and the target. Leave it out if the model returns its own.
        collate_fn: It makes a micro-batch of a list of items.
        config: The tables of a config file. By default, an epoch of AdamW at 0.001 with batch 32.
        out: The run folder. By default, `runs/` and the script's name.
        ranks: Processes on this machine, such as one per GPU. Any number gives the same result.
        device: What to compute on.
        resume: `True` goes on from the folder's checkpoint even if the model has other weights
            than the run began with. `False` refuses a folder that holds a run.
        overwrite: Replaces the folder's run.
        plugins: Folders of WebAssembly plugins that the config names.
        profile: Writes `trace.json` in the run folder.
        fixed_copies: Submodules that are untrained copies of trained ones and should stay as they
            are, such as a teacher. One that should move belongs under `model.moving_averages`.

    Raises:
        ConfigError: Something was refused before training. `CaptureError` is of this kind.
        TrainingError: A fault could not be recovered from.
        Stopped: A signal has stopped the run, other than by Ctrl-C, which is a `KeyboardInterrupt`.
        TrainerError: The run has finished, and this machine cannot see its folder.
    """
    if resume and overwrite:
        raise ConfigError("pass resume=True or overwrite=True, and not both")
    data = Data(dataset, eval_data, collate_fn)
    settings, machine = Settings(config, loss is not None), _job.Machine.find()
    script = Path(sys.argv[0]).stem.lstrip("-") or "fit"
    out = Path(Path("runs", script) if out is None else out).resolve()
    flags = [f"--ranks={ranks}", f"--device={device}", *["--overwrite"] * overwrite]
    folders = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
    flags += [*["--profile"] * profile, *(f"--plugins={os.fspath(it)}" for it in folders)]
    fixed = [fixed_copies] if isinstance(fixed_copies, str) else fixed_copies
    # `torch.compile` only wraps it.
    model = getattr(model, "_orig_mod", model)

    with _draft(out, machine) as draft:
        captured, identity = prepare(model, loss, data, settings, draft)
        copies.check(captured.task.state, captured.trace, settings.moving_copies, fixed)
        tables = settings.complete(captured, draft, eval_data is not None)
        try:
            (draft / "trainer.toml").write_text(tomli_w.dumps(tables))
        except TypeError as error:
            raise ConfigError(f"config: {error}") from None
        if machine.number == 0:
            _folder.check_resume(out, draft, identity, resume, overwrite)
            _announce(captured, settings)
        _job.run(draft / "trainer.toml", out, flags, machine)
    return _result(model, out, identity["graph"] if machine.number else None)


@contextmanager
def _draft(out: Path, machine: _job.Machine) -> Iterator[Path]:
    """Only machine 0 has the run folder."""
    with _folder.new_draft(out) if machine.number == 0 else tempfile.TemporaryDirectory() as draft:
        yield Path(draft)


def _announce(captured: whole.Captured, settings: Settings) -> None:
    state = captured.task.state
    left = [name for name, module in state.model.named_modules() if module in state.left_in_eval]
    if left:
        stay = f"and {len(left) - 1} more modules stay" if len(left) > 1 else "stays"
        print(f"`{left[0]}` {stay} in eval mode; call model.train() to change that")
    if captured.loss_problem:
        print(f"the loss runs in Python, on the whole batch, since {captured.loss_problem}")
    if captured.cut == Cut.WHOLE:
        print(f"each batch is one micro-batch, on one rank, since {captured.reason}")
    elif captured.trace.graph.normalized and settings.cuts_by_default:
        print(
            f"batch norm sees up to {settings.micro_batch} samples at a time; "
            "train.micro_batch sets that"
        )


def _result(model: torch.nn.Module, out: Path, graph: str | None) -> Run:
    """Any machine but the first gives its `graph`, to tell the run's folder from a stale one."""
    if graph and _folder.graph_in(out) != graph:
        raise TrainerError(
            f"the run has finished, but this machine cannot see its weights in {out}, so the model "
            "here is untrained; use it on machine 0 alone, or put `out` in a shared folder"
        )
    tensors = (
        dict(model.named_buffers())
        | model.state_dict(keep_vars=True)
        | dict(model.named_parameters())
    )
    lora = json.loads((out / "description.json").read_text()).get("lora")
    with safe_open(out / "model.safetensors", "pt") as trained, torch.no_grad():
        for name in tensors.keys() & set(trained.keys()):
            new, own = trained.get_tensor(name), tensors[name]
            # What has not changed keeps any digits beyond float32.
            if not torch.equal(own.to("cpu", new.dtype), new):
                own.copy_(new)
        for layer in lora["layers"] if lora else []:
            name, settings = layer["weight"].removesuffix(".weight"), lora["settings"]
            down, up = (trained.get_tensor(f"{name}.lora_{it}.weight") for it in "AB")
            update = up @ down * (settings["alpha"] / settings["rank"])
            weight = tensors[layer["weight"]]
            weight += (update.T if layer["is_transposed"] else update).to(weight.device)
    return Run(out, json.loads((out / "summary.json").read_text()))
