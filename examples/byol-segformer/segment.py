"""Trains SegFormer's segmentation head on a frozen encoder."""

from pathlib import Path

import torch
from common import command_line, images_of, read_image, read_settings, standardized
from torch import nn
from torch.nn import functional as F
from torchvision.io import decode_image
from torchvision.transforms.v2.functional import InterpolationMode, resize
from transformers import SegformerConfig, SegformerForSemanticSegmentation, SegformerModel

import trainer

UNLABELLED = 255


class Scenes(torch.utils.data.Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __init__(self, paths: list[Path], size: int) -> None:
        self.paths, self.size = paths, [size, size]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        path = self.paths[index]
        mask = decode_image(str(path.parent.with_name("masks") / f"{path.stem}.png"))
        mask = resize(mask, self.size, InterpolationMode.NEAREST_EXACT)
        return resize(read_image(path), self.size), mask[0].long()


class Segmenter(nn.Module):
    """Scores each pixel. SegFormer itself scores one in sixteen."""

    def __init__(self, config: SegformerConfig) -> None:
        super().__init__()
        self.net = SegformerForSemanticSegmentation(config)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return F.interpolate(
            self.net(standardized(images)).logits, images.shape[2:], mode="bilinear"
        )


def main() -> None:
    parser = command_line(__doc__, "runs/segment")
    parser.add_argument("--encoder", type=Path, help="from pretrain.py; without it, a random one")
    args = parser.parse_args()
    settings = read_settings(args.set)
    torch.manual_seed(settings["seed"])
    config = SegformerConfig(**settings["encoder"])
    config.num_labels = settings["classes"]
    model = Segmenter(config)
    if args.encoder:
        if not args.encoder.is_dir():
            parser.error(f"there is no {args.encoder}; pretrain.py makes it")
        pretrained = SegformerModel.from_pretrained(args.encoder)
        model.net.segformer.load_state_dict(pretrained.state_dict())
    # A frozen encoder should drop no paths.
    model.net.segformer.train(False)
    trainer.fit(
        model,
        Scenes(images_of(settings, "train"), **settings["masks"]),
        eval_data=Scenes(images_of(settings, "eval"), **settings["masks"]),
        loss=nn.CrossEntropyLoss(ignore_index=UNLABELLED),
        config={"seed": settings["seed"], **settings["segment"]},
        out=args.out,
        ranks=args.ranks,
        device=args.device,
    )


if __name__ == "__main__":
    main()
