"""Does in PyTorch what an example's run did, and prints its steps and its evaluation.

Usage: START RUN, two run folders. START has the first weights, and the samples as `spy` kept them.
"""

import json
import math
import sys
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from stepping import over_micro_batches

from . import models
from .samples import read_batches, read_fields


def load(config, fields, run):
    model = models.build(config["model"], fields)
    model.load(load_file(run / "model.safetensors"))
    return model


def make_optimizer(table, model):
    left, groups = (
        {name: it for name, it in model.network.named_parameters() if it.requires_grad},
        [],
    )
    for group in table.get("groups", []):
        names = [name for name in left if any(fnmatchcase(name, it) for it in group["parameters"])]
        groups.append({**group, "params": [left.pop(name) for name in names]})
    groups.insert(0, {"params": list(left.values())})
    return torch.optim.AdamW(
        groups, **{key: table[key] for key in ["lr", "betas", "eps", "weight_decay"]}
    )


def rate_factor(config, step):
    warmup, length = config["scheduler"].get("warmup", 0), config["train"]["max_steps"]
    if step < warmup:
        return (step + 1) / warmup
    is_cosine = config["scheduler"]["plugin"] == "cosine"
    return (1 + math.cos(math.pi * (step - warmup) / (length - warmup))) / 2 if is_cosine else 1


def is_frozen(group, step, steps_in_epoch):
    def steps(span):
        amount, unit = span.split()
        return float(amount) * (steps_in_epoch if unit == "epochs" else 1)

    return (
        not steps(group.get("frozen_until", "0 steps"))
        <= step
        < steps(group.get("frozen_after", "inf steps"))
    )


def train(config, model, batches):
    table, network = config["optimizer"], model.network.train()
    optimizer = make_optimizer(table, model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_factor(config, step))
    average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(table.get("ema_decay", 0)))
    average.update_parameters(network)
    for step in range(config["train"]["max_steps"]):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.requires_grad_(not is_frozen(group, step, len(batches)))
        optimizer.zero_grad()
        loss = over_micro_batches(network, batches[step % len(batches)], model.loss)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(
            network.parameters(), table.get("clip_norm", math.inf)
        )
        yield {"loss": loss.item(), "lr": scheduler.get_last_lr()[0], "gradient_norm": norm.item()}
        optimizer.step()
        scheduler.step()
        model.after_step()
        average.update_parameters(network)
    network.load_state_dict(average.module.state_dict())


@torch.no_grad()
def evaluate(model, batches):
    network, parts = model.network.eval(), [part for batch in batches for part in batch]
    loss = over_micro_batches(network, parts, model.loss)
    return {"loss": loss.item(), **model.figures(parts)}


def distance(model, state):
    parameters = model.network.named_parameters()
    return math.hypot(*((own.double() - state[name]).norm().item() for name, own in parameters))


start, run = map(Path, sys.argv[1:])
config = tomllib.loads((run / "config.toml").read_text())
batches, fields = read_batches(start, config["train"]), read_fields(start)
twin, result = load(config, fields, start), load_file(run / "model.safetensors")
moved, steps = distance(twin, result), list(train(config, twin, batches))
figures = evaluate(load(config, fields, run), batches)
print(json.dumps({"steps": steps, "apart": distance(twin, result) / moved, "eval": figures}))
