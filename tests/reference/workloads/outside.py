"""Asks torchvision, transformers and pycocotools for their own answers.

Hub files come from the cache that trainer has filled, with the network off.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from .samples import read_batches


def make_resnets(*depths):
    """Their statistics are those of a batch, so that every layer counts and logits stay small."""
    torch.manual_seed(0)
    for depth in depths:
        model = torchvision.models.get_model(f"resnet{depth}", num_classes=10)
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = None
                torch.nn.init.uniform_(module.weight, 0.2, 0.6)
        model(torch.randn(16, 3, 64, 64))
        save_file(model.state_dict(), f"resnet{depth}.safetensors")


@torch.no_grad()
def logits_apart(*runs):
    """Each run folder is named after its depth."""
    for run in map(Path, runs):
        [[part]] = read_batches(run, {"batch": 1000, "micro_batch": 1000})
        model = torchvision.models.get_model(run.name, num_classes=part["output"].shape[1]).eval()
        is_hubs = run.name == "resnet18"
        file = (
            hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
            if is_hubs
            else f"{run}.safetensors"
        )
        model.load_state_dict(load_file(file))
        # In float32 PyTorch's own rounding reaches 6e-5, and depends on the processor.
        logits = model.double()(part["input"].double())
        yield {
            "apart": (logits - part["output"]).abs().max().item(),
            "spread": logits.std(0).mean().item(),
        }


@torch.no_grad()
def distilgpt2_loss(ids, context):
    from transformers import GPT2Config, GPT2LMHeadModel

    state = load_file(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    model = GPT2LMHeadModel.from_pretrained(None, config=GPT2Config(n_layer=6), state_dict=state)
    rows = torch.tensor(json.loads(Path(ids).read_text())).unfold(0, int(context) + 1, int(context))
    yield model.eval()(rows, labels=rows).loss.item()


def coco_figures(annotations, detections):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(sys.stderr):
        truth = COCO(annotations)
        truth.dataset["info"] = {}
        judge = COCOeval(truth, truth.loadRes(detections), "bbox")
        judge.evaluate()
        judge.accumulate()
        judge.summarize()
    names = ["map", "map_50", "map_75", "map_small", "map_medium", "map_large"]
    yield {**dict(zip(names, judge.stats, strict=False)), "mar": judge.stats[8]}


print(json.dumps(list(globals()[sys.argv[1]](*sys.argv[2:]) or [])))
