"""Exports a model to ONNX, and later does in PyTorch what the runs of its files did.

Usage: `export JOB WAY...` writes the samples and each `WAY.onnx`. `follow JOB WAY...` prints how
far from PyTorch each way's two runs are: `WAY-1`, of one step at a rate of 1, and `WAY-10`.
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
    floor = 1e-3 * max(it.norm().item() for it in theirs.values())
    return max(apart(ours[name], it, floor) for name, it in theirs.items())


def follow(ways):
    _, stepped = train(Path(f"{ways[0]}-1"))
    losses, twin = train(Path(f"{ways[0]}-10"))
    model, inputs, _ = torch.load("start.pt", weights_only=False)
    start = {name: it.clone() for name, it in model.state_dict().items()}
    counts = [name for name in start if name.endswith("num_batches_tracked")]
    parameters = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    buffers = [name for name in start if name not in parameters + counts]

    def gap(ours, theirs, names):
        ours, theirs = (
            {it: state[it].double() - start[it].double() for it in names}
            for state in [ours, theirs]
        )
        return worst(ours, theirs) if names else 0

    def lines(path):
        return [json.loads(line) for line in path.read_text().splitlines()]

    for way in ways:
        run = Path(f"{way}-10")
        result = load_file(run / "model.safetensors")
        model.load_state_dict(result, strict=True)
        # PyTorch fills in the counts that a dictionary lacks, even when strict.
        assert result.keys() == start.keys() and all(result[name] == 10 for name in counts)
        outputs = [it["output"]["values"] for it in lines(run / "kept/spy/samples.jsonl")]
        ours = [it["loss"] for it in lines(run / "events.jsonl") if it["event"] == "step"]
        first = load_file(f"{way}-1/model.safetensors")
        yield (
            way,
            {
                "outputs": apart(torch.tensor(outputs), model.eval()(inputs).flatten(1)),
                "gradients": gap(first, stepped.state_dict(), parameters),
                "first loss": apart(torch.tensor(ours[0]), losses[0]),
                "losses": apart(torch.tensor(ours), losses),
                "parameters": gap(result, twin.state_dict(), parameters),
                "buffers": gap(result, twin.state_dict(), buffers),
            },
        )


task, job, *ways = sys.argv[1:]
if task == "export":
    export(JOBS[job], ways)
else:
    print(json.dumps(dict(follow(ways))))
