"""torchvision's Faster R-CNN, which trains for as long as it is asked to."""

import argparse
import json
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.io import decode_image
from torchvision.models.detection import FasterRCNN, fasterrcnn_resnet50_fpn
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from stretch import serve, time_steps

Sample = tuple[Tensor, dict[str, Tensor]]


def seeded_weights() -> dict[str, Tensor]:
    """Random ones, with statistics that keep activations in range, and scores that differ."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = fasterrcnn_resnet50_fpn(weights_backbone=None)
        for name, norm in model.named_modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.momentum = 1
                norm.weight.uniform_(0.5, 1).mul_(0.2 if name.endswith("bn3") else 1)
                norm.bias.normal_(0, 0.1)
        coarse = torch.randn(4, 3, 12, 12)
        model.backbone(nn.functional.interpolate(coarse, 160, mode="bicubic"))
        model.roi_heads.box_predictor.cls_score.weight.mul_(8)
    return dict(model.state_dict())


def fine_tuned(weights: Path | str, **keys: object) -> nn.Module:
    """What `fasterrcnn_resnet50_fpn` builds when it is given weights."""
    model = FasterRCNN(resnet_fpn_backbone(backbone_name="resnet50", weights=None), 91, **keys)
    model.load_state_dict(torch.load(weights))
    twin: nn.Module = model
    return twin


def read(annotations: Path) -> Iterator[Sample]:
    document = json.loads(annotations.read_text())
    for image in document["images"]:
        objects = [it for it in document["annotations"] if it["image_id"] == image["id"]]
        boxes = torch.tensor([it["bbox"] for it in objects]).float().reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        labels = torch.tensor([it["category_id"] for it in objects], dtype=torch.int64)
        pixels = decode_image(str(annotations.parent / image["file_name"])) / 255
        yield pixels, {"boxes": boxes, "labels": labels}


class Training:
    def __init__(self, annotations: Path, weights: Path, side: int, batch: int) -> None:
        self.samples, self.batch = list(read(annotations)), batch
        self.model = fine_tuned(weights, min_size=side)
        trained = [it for it in self.model.parameters() if it.requires_grad]
        self.optimizer = torch.optim.SGD(trained, 1e-5, 0.9, weight_decay=1e-4, fused=True)

    def steps(self) -> Iterator[int]:
        for start in cycle(range(0, len(self.samples), self.batch)):
            images, targets = zip(*self.samples[start : start + self.batch], strict=True)
            self.optimizer.zero_grad()
            losses = self.model(images, targets)
            torch.autograd.backward(torch.stack(list(losses.values())).sum())
            self.optimizer.step()
            yield len(images)

    def speed(self, seconds: float, threads: int, channels_last: bool) -> float:
        torch.set_num_threads(threads)
        layout = torch.channels_last if channels_last else torch.contiguous_format
        self.model.to(memory_format=layout)
        self.optimizer.state.clear()
        return time_steps(self.steps(), seconds, lambda: None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"annotations": Path, "weights": Path, "side": int, "batch": int}.items():
        parser.add_argument(name, type=kind)
    args = parser.parse_args()
    if not args.weights.exists():
        torch.save(seeded_weights(), args.weights)
    torch.set_flush_denormal(True)
    serve(Training(args.annotations, args.weights, args.side, args.batch).speed)


if __name__ == "__main__":
    main()
