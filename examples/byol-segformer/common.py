"""What both stages share: the command line, the settings, and the reading of images."""

import argparse
import tomllib
from pathlib import Path
from typing import Any

import torch
from torchvision.io import decode_image

HERE = Path(__file__).resolve().parent


def command_line(description: str | None, out: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path(out), help="the run folder")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a change to settings.toml"
    )
    return parser


def read_settings(changes: list[str]) -> dict[str, Any]:
    """Each change is a dotted key, and a value in TOML or a bare string."""
    settings = tomllib.loads((HERE / "settings.toml").read_text())
    settings["data"] = HERE / settings["data"]
    for change in changes:
        key, _, text = change.partition("=")
        *tables, name = key.split(".")
        if (top := key.partition(".")[0]) not in settings:
            raise SystemExit(f"--set {change}: settings.toml has no `{top}`")
        table: Any = settings
        for inner in tables:
            table = table[int(inner)] if isinstance(table, list) else table.setdefault(inner, {})
        try:
            table[name] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            table[name] = text
    return settings


def images_of(settings: dict[str, Any], part: str) -> list[Path]:
    folder = Path(settings["data"], part, "images").resolve()
    if not (paths := sorted(folder.glob("*"))):
        raise SystemExit(f"{folder} has no images; make them with `./x data byol-segformer`")
    return paths


def read_image(path: Path) -> torch.Tensor:
    image: torch.Tensor = decode_image(str(path), "RGB")
    return image


def standardized(images: torch.Tensor) -> torch.Tensor:
    """Each by its own mean colour and contrast. Images stay bytes until they reach the model."""
    centred = images.float() - images.float().mean((2, 3), keepdim=True)
    return centred / (centred.std((1, 2, 3), keepdim=True) + 1)
