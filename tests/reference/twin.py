"""Does in PyTorch what a run's config.toml says, and prints how far the run is from that.

Usage: twin.py START RUN..., in pairs: the run folder with the first weights, then the trained one.
"""

import json
import sys
import tomllib
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn import functional

from stepping import over_micro_batches
from twins import Cnn, Mlp

REGRESSIONS = {"mse": functional.mse_loss, "l1": functional.l1_loss, "huber": functional.huber_loss}
OPTIMIZERS = {
    "sgd": "SGD",
    "adam": "Adam",
    "adamw": "AdamW",
    "muon": "Muon",
    "adafactor": "Adafactor",
}
BINARY = "binary-cross-entropy"


def samples(table):
    header = Path(table["path"]).read_text().splitlines()[0].split(",")
    rows = np.loadtxt(table["path"], delimiter=",", skiprows=1, dtype=np.float32)
    label = header.index(table["label"])
    normalize, *soften = table["transforms"]
    inputs = (np.delete(rows, label, axis=1) - normalize["mean"]) / normalize["std"]
    targets = torch.tensor(rows[:, label])
    inputs = torch.tensor(inputs).reshape(-1, *table["shape"])
    if soften:
        certain = functional.one_hot(targets.long(), 10)
        return inputs, 0.75 * certain + 0.25 * certain.roll(1, 1)
    return inputs, targets if table.get("task") == "regression" else targets.long()


def options(table):
    the_hosts = ("plugin", "sha256", "built_in", "trainable")
    return {key: value for key, value in table.items() if key not in the_hosts}


def load_model(config, run):
    outputs = 1 if config["loss"]["plugin"] in REGRESSIONS else 10
    table = config["model"]
    kind, size = (Cnn, (1, 8, 8)) if table["plugin"] == "cnn" else (Mlp, 64)
    settings = options(table)
    model = kind(size, settings.pop("outputs", outputs), **settings)
    model.load_state_dict(load_file(run / "model.safetensors"), strict=True)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = any(fnmatch(name, it) for it in table.get("trainable", ["*"]))
    return model


def loss_sum_and_count(table, output, target):
    if loss := REGRESSIONS.get(table["plugin"]):
        return loss(output[:, 0], target, reduction="sum", **options(table)), len(target)
    if table["plugin"] == BINARY:
        output, target = output[target >= 0, 0], target[target >= 0].float()
        total = functional.binary_cross_entropy_with_logits(
            output, target, reduction="sum", pos_weight=torch.tensor(table["pos_weight"])
        )
        return total, len(target)
    if table["plugin"] == "focal":
        surprise = functional.cross_entropy(output, target, reduction="none")
        return ((1 - (-surprise).exp()) ** table["gamma"] * surprise).sum(), len(target)
    weights = torch.tensor(table.get("weights", [1.0] * 10))
    ignored = table.get("ignore_index", -100)
    total = functional.cross_entropy(
        output,
        target,
        weights,
        ignore_index=ignored,
        reduction="sum",
        label_smoothing=table.get("smoothing", 0.0),
    )
    return total, len(target) if target.ndim == 2 else weights[target[target != ignored]].sum()


def make_optimizers(config, model):
    """The default group's first. Each other group has a kind of its own."""
    table, rest, optimizers = dict(config["optimizer"]), dict(model.named_parameters()), []
    shared = {key: table[key] for key in ("lr", "weight_decay")}
    for group in *table.pop("groups", []), {**table, "parameters": ["*"]}:
        settings = {**shared, **group}
        kind, patterns = (
            getattr(torch.optim, OPTIMIZERS[settings.pop("kind")]),
            settings.pop("parameters"),
        )
        names = [name for name in rest if any(fnmatch(name, it) for it in patterns)]
        settings = {key: it for key, it in settings.items() if key not in ("clip_norm", "frozen")}
        optimizers.append(kind([rest.pop(name) for name in names], **settings))
    return optimizers[::-1]


def make_scheduler(table, optimizer, steps):
    schedules, settings = torch.optim.lr_scheduler, options(table)
    match table["plugin"]:
        case "cosine":
            return schedules.CosineAnnealingLR(optimizer, steps)
        case "linear":
            return schedules.LinearLR(optimizer, 1.0, 0.0, steps)
        case "step":
            return schedules.StepLR(optimizer, table["every"], table["gamma"])
        case "one-cycle":
            peak = optimizer.defaults["lr"]
            return schedules.OneCycleLR(optimizer, peak, steps, cycle_momentum=False, **settings)
        case "plateau":
            assert settings.pop("metric") == "accuracy"
            return schedules.ReduceLROnPlateau(optimizer, "max", **settings)
    return schedules.MultiStepLR(optimizer, table.get("milestones", []))


def step_loss(config, model, inputs, targets):
    def run(call, part):
        return *loss_sum_and_count(config["loss"], call(part[0]), part[1]), len(part[1])

    count = -(-len(targets) // config["train"]["micro_batch"])
    parts = zip(inputs.tensor_split(count), targets.tensor_split(count), strict=True)
    return over_micro_batches(model, parts, run)


def train(config, model):
    inputs, targets = samples(config["data"]["train"])
    size = config["train"]["batch"]
    batches = list(zip(inputs.split(size), targets.split(size), strict=True))
    optimizer, *others = make_optimizers(config, model)
    scheduler = make_scheduler(config["scheduler"], optimizer, config["train"]["max_steps"])
    for step in range(config["train"]["max_steps"]):
        loss = step_loss(config, model, *batches[step % len(batches)])
        model.zero_grad()
        loss.backward()
        limit = config["optimizer"].get("clip_norm", float("inf"))
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
        yield {"loss": loss.item(), "lr": scheduler.get_last_lr()[0], "gradient_norm": norm.item()}
        for each in optimizer, *others:
            each.step()
        if config["scheduler"]["plugin"] != "plateau":
            scheduler.step()
        elif (step + 1) % config["train"]["eval_every_steps"] == 0:
            scheduler.step(evaluate(config, model)["accuracy"])
            model.train()


@torch.no_grad()
def evaluate(config, model):
    inputs, targets = samples(config["data"]["eval"])
    output = model.eval()(inputs)
    total, count = loss_sum_and_count(config["loss"], output, targets)
    figures = {"samples": len(targets), "loss": (total / count).item()}
    if config["loss"]["plugin"] == BINARY:
        figures["accuracy"] = ((output[:, 0] > 0) == targets)[targets >= 0].double().mean().item()
    elif config["loss"]["plugin"] not in REGRESSIONS:
        counted = targets != config["loss"].get("ignore_index", -100)
        output, targets = output[counted], targets[counted]
        predicted = output.argmax(1)
        confusion = torch.bincount(10 * targets + predicted, minlength=100).reshape(10, 10).double()
        f1 = 2 * confusion.diag() / (confusion.sum(0) + confusion.sum(1))
        figures["accuracy"] = (predicted == targets).double().mean().item()
        figures["top_3"] = (
            (output.topk(3).indices == targets[:, None]).any(1).double().mean().item()
        )
        figures["f1"] = f1.nanmean().item()
    return figures


def compare(start, run):
    config = tomllib.loads((run / "config.toml").read_text())
    twin, theirs = load_model(config, start), load_model(config, run)
    first = {name: value.clone() for name, value in twin.state_dict().items()}
    steps = list(train(config, twin))

    def distance(state):
        return max((state[name] - v).abs().max().item() for name, v in theirs.state_dict().items())

    return {
        "steps": steps,
        "moved": distance(first),
        "apart": distance(twin.state_dict()),
        "eval": evaluate(config, theirs),
    }


if __name__ == "__main__":
    folders = [Path(argument) for argument in sys.argv[1:]]
    print(json.dumps([compare(*pair) for pair in zip(folders[::2], folders[1::2], strict=True)]))
