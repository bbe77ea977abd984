"""Exports a model to ONNX, and later does in PyTorch what the runs of its files did.

Usage: `export JOB WAY...` writes the samples and each `WAY.onnx`. `follow JOB WAY...` prints how
far from PyTorch each way's two runs are: `WAY-1`, of one step at a rate of 1, and `WAY-10`.
`evaluate JOB` does so for the outputs of the run in `out`, and names the statistics that it moved.
`resave RUN NAME` writes `start.bin`.
"""

import json
import sys
import tomllib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from stepping import over_micro_batches

from .models import JOBS

SAMPLES = 18
TRACED = {"dynamo": False, "do_constant_folding": False}
TRAINING = {**TRACED, "training": torch.onnx.TrainingMode.TRAINING}
ANY_BATCH = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
# Whether the model is in training, the samples of the example, and the exporter's arguments.
WAYS = {
    "advised": (True, 2, {"optimize": False, "dynamic_shapes": ({0: "batch"},)}),
    "any-length": (True, 2, {"optimize": False, "dynamic_shapes": ({0: "batch", 1: "length"},)}),
    "one-sample": (True, 1, {"optimize": False}),
    "two-samples": (True, 2, {"optimize": False}),
    "traced": (True, 2, {**TRAINING, **ANY_BATCH}),
    "traced-one-sample": (True, 1, TRAINING),
    "traced-two-samples": (True, 2, TRAINING),
    "inference": (False, 2, {}),
    "traced-inference": (False, 2, {"dynamo": False}),
    "traced-unfolded": (False, 2, TRACED),
}


def export(job, ways):
    """Tracing in training moves the running statistics, so one such way may come, and first."""
    torch.manual_seed(0)
    model, (inputs, targets) = job.model(), job.samples(SAMPLES)
    np.savez("samples.npz", x=inputs, y=targets)
    for way in ways:
        is_training, size, arguments = WAYS[way]
        example = (inputs[:size],)
        torch.onnx.export(model.train(is_training), example, f"{way}.onnx", **arguments)
    torch.save((model, inputs, targets), "start.pt")


def resave(run, dropped):
    """Saves a run's weights with PyTorch's own types, and without one name."""
    model, *_ = torch.load("start.pt", weights_only=False)
    model.load_state_dict(load_file(f"{run}/model.safetensors"))
    torch.save({key: it for key, it in model.state_dict().items() if key != dropped}, "start.bin")


def train(run):
    """Gives the losses, and the model with the gradients of its last step."""
    config = tomllib.loads((run / "config.toml").read_text())
    model, inputs, targets = torch.load("start.pt", weights_only=False)
    rates = {key: config["optimizer"][key] for key in ["lr", "momentum"]}
    optimizer, losses = torch.optim.SGD(model.train().parameters(), **rates), []

    def summed(call, part):
        loss = cross_entropy(call(inputs[part]), targets[part], reduction="sum")
        return loss, targets[part].numel(), len(part)

    batches = torch.arange(SAMPLES).split(config["train"]["batch"])
    for step in range(config["train"]["max_steps"]):
        batch = batches[step % len(batches)]
        parts = batch.tensor_split(-(-len(batch) // config["train"]["micro_batch"]))
        optimizer.zero_grad()
        loss = over_micro_batches(model, parts, summed)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses), model


def apart(ours, theirs, floor=1e-12):
    return ((ours - theirs).double().norm() / theirs.double().norm().clamp(min=floor)).item()


def worst(ours, theirs):
    """Tensor by tensor. One that hardly moves is mostly rounding, and is judged beside the rest."""
    floor = 1e-3 * max(it.norm().item() for it in theirs.values()) + 1e-12
    return max(apart(ours[name], it, floor) for name, it in theirs.items())


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def outputs_apart(run, model, inputs):
    outputs = [it["output"]["values"] for it in lines(run / "kept/spy/samples.jsonl")]
    return apart(torch.tensor(outputs), model.eval()(inputs).flatten(1))


def follow(ways):
    _, stepped = train(Path(f"{ways[0]}-1"))
    losses, twin = train(Path(f"{ways[0]}-10"))
    model, inputs, _ = torch.load("start.pt", weights_only=False)
    start = {name: it.double() for name, it in model.state_dict().items()}
    counts = [name for name in start if name.endswith("num_batches_tracked")]
    parameters = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    exact = [
        name
        for name, it in model.state_dict().items()
        if not it.is_floating_point() or it.isinf().any()
    ]
    buffers = [name for name in start if name not in parameters + exact]

    def gap(ours, theirs, names):
        moves = [{name: it[name].double() - start[name] for name in names} for it in [ours, theirs]]
        return worst(*moves) if names else 0

    for way in ways:
        run = Path(f"{way}-10")
        first, last = (load_file(f"{way}-{steps}/model.safetensors") for steps in [1, 10])
        model.load_state_dict(last, strict=True)
        # PyTorch fills in the counts that a dictionary lacks, even when strict.
        assert last.keys() == start.keys()
        for name, theirs in twin.state_dict().items():
            assert last[name].dtype == theirs.dtype, name
            # The file has no counts, so they start from 0.
            assert name not in counts or last[name] == (20 if job == "twice" else 10), name
            assert name in counts or name not in exact or last[name].equal(theirs), name
        ours = [it["loss"] for it in lines(run / "events.jsonl") if it["event"] == "step"]
        gaps = {
            "outputs": outputs_apart(run, model, inputs),
            "gradients": gap(first, stepped.state_dict(), parameters),
            "first loss": apart(torch.tensor(ours[0]), losses[0]),
            "losses": apart(torch.tensor(ours), losses),
            "parameters": gap(last, twin.state_dict(), parameters),
            "buffers": gap(last, twin.state_dict(), buffers),
        }
        yield way, gaps


def evaluate(run):
    model, inputs, _ = torch.load("start.pt", weights_only=False)
    result = load_file(run / "model.safetensors")
    statistics = [(name, it) for name, it in model.named_buffers() if "running_" in name]
    moved = [name for name, it in statistics if not it.equal(result[name])]
    missing, unexpected = model.load_state_dict(result, strict=False)
    assert not unexpected and all(name.startswith("spare.") for name in missing), missing
    return {"outputs": outputs_apart(run, model, inputs), "moved": moved}


task, job, *ways = sys.argv[1:]
if task == "export":
    export(JOBS[job], ways)
elif task == "resave":
    resave(job, *ways)
else:
    print(json.dumps(dict(follow(ways)) if task == "follow" else evaluate(Path("out"))))
