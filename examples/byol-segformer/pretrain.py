"""Trains a SegFormer encoder without labels, by BYOL."""

import copy
from pathlib import Path

import torch
from common import command_line, images_of, read_image, read_settings, standardized
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import v2
from transformers import SegformerConfig, SegformerModel

import trainer


def recoloured(image: torch.Tensor) -> torch.Tensor:
    """Mixes the channels at random, or BYOL would match two views by their colours alone."""
    return (torch.rand(3, 3) / 3 @ image.flatten(1).float()).byte().view_as(image)


class Views(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """Two crops of each image, each in colours of its own."""

    def __init__(self, paths: list[Path], size: int, scale: list[float]) -> None:
        self.paths, self.crop = paths, v2.RandomResizedCrop(size, scale)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        image = read_image(self.paths[index])
        return {name: recoloured(self.crop(image)) for name in ("first", "second")}


def mlp(inputs: int, hidden: int, output: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, output)
    )


class Network(nn.Module):
    def __init__(self, config: SegformerConfig, hidden: int, output: int) -> None:
        super().__init__()
        self.encoder = SegformerModel(config)
        self.projector = mlp(sum(config.hidden_sizes), hidden, output)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # The segmentation head reads every stage, so each is trained directly.
        maps = self.encoder(standardized(images), output_hidden_states=True).hidden_states
        features = torch.cat([it.mean((2, 3)) for it in maps], 1)
        projection: torch.Tensor = self.projector(features)
        return projection


class Byol(nn.Module):
    """Nothing here moves `target`. The setting `model.moving_averages` does."""

    def __init__(self, config: SegformerConfig, hidden: int, output: int) -> None:
        super().__init__()
        self.online = Network(config, hidden, output)
        self.predictor = mlp(output, hidden, output)
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def forward(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        predicted = self.predictor(self.online(torch.cat([first, second])))
        wanted = self.target(torch.cat([second, first]))
        return (2 - 2 * F.cosine_similarity(predicted, wanted)).mean()


def main() -> None:
    parser = command_line(__doc__, "runs/byol-segformer")
    parser.add_argument("--profile", action="store_true", help="write a trace of the whole run")
    args = parser.parse_args()
    settings = read_settings(args.set)
    torch.manual_seed(settings["seed"])
    model = Byol(SegformerConfig(**settings["encoder"]), **settings["heads"])
    run = trainer.fit(
        model,
        Views(images_of(settings, "unlabelled"), **settings["views"]),
        eval_data=Views(images_of(settings, "train"), **settings["views"]),
        config={"seed": settings["seed"], **settings["pretrain"]},
        out=args.out,
        ranks=args.ranks,
        device=args.device,
        profile=args.profile,
    )
    model.online.encoder.save_pretrained(run.path / "encoder")


if __name__ == "__main__":
    main()
