"""Loading alone, beside PyTorch's DataLoader: JPEGs decoded, cropped, flipped and normalized."""

import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from compare import CORES, HERE, Bench, counted, heading, layout, note, rate, ratios, row, spread
from ours import trainer_side
from stretch import Side
from theirs import Twin, serving

WIDTH, HEIGHT, QUALITY = 500, 375, 90
# Files are links to a few photos, since neither side keeps what it has decoded.
PHOTOS, FILES = 32, 8192
DECODERS = ["PIL", "torchvision.io"]


def photo(chance: np.random.Generator) -> Image.Image:
    """Shapes with sharp edges, under texture whose amplitude falls with frequency as in nature."""
    shapes = Image.new("RGB", (WIDTH, HEIGHT), "grey")
    for _ in range(20):
        (left, right), (top, bottom) = (sorted(chance.integers(it, size=2)) for it in shapes.size)
        colour = tuple(chance.integers(40, 216, 3).tolist())
        ImageDraw.Draw(shapes).ellipse((left, top, right, bottom), colour)
    frequency = np.hypot(np.fft.fftfreq(HEIGHT)[:, None], np.fft.rfftfreq(WIDTH))
    spectrum = np.fft.rfft2(chance.normal(size=(4, HEIGHT, WIDTH))) / (frequency + 1 / WIDTH)
    texture = np.fft.irfft2(spectrum, (HEIGHT, WIDTH))
    texture /= texture.std()
    # Brightness varies more than colour.
    pixels = np.asarray(shapes) + (30 * texture[:1] + 8 * texture[1:]).transpose(1, 2, 0)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_photos(folder: Path) -> float:
    """Gives their mean size in bytes."""
    chance = np.random.default_rng(0)
    paths = [folder / f"{nth % 2}/{nth}.jpg" for nth in range(FILES)]
    for path in paths[:PHOTOS]:
        path.parent.mkdir(exist_ok=True)
        photo(chance).save(path, quality=QUALITY)
    for nth in range(PHOTOS, FILES):
        os.link(paths[nth % PHOTOS], paths[nth])
    return sum(path.stat().st_size for path in paths[:PHOTOS]) / PHOTOS


def dataloader_sides(twin: Twin, config: str = "loading") -> dict[str, Side]:
    return {
        f"{decoder}, {counted(workers, 'worker')}": twin.side(
            decoder=decoder, workers=workers, config=config
        )
        for decoder in DECODERS
        for workers in sorted({0, CORES, CORES + 1, 2 * CORES})
    }


def compare_loading(bench: Bench, name: str) -> None:
    config = HERE / f"{name}.toml"
    with tempfile.TemporaryDirectory() as folder, serving("load_twin.py", folder) as twin:
        size = write_photos(Path(folder))
        note("loading: DataLoader")
        theirs = dataloader_sides(twin, name)
        their_setup = bench.fastest(theirs)
        note("loading: trainer")
        command = bench.command(config, f"--set=data.train.path={folder}")
        ours = {
            f"{counted(ranks, 'rank')} of {counted(loaders, 'loader')}": trainer_side(
                [*command, *layout(ranks, 1), f"--set=loader.threads={loaders}"]
            )
            for ranks, loaders in [(1, CORES), (1, CORES + 1), (2, max(1, CORES // 2))]
        }
        our_setup = bench.fastest(ours)
        our_runs, their_runs = bench.take_turns(ours[our_setup], theirs[their_setup])
    heading("Loading alone", "trainer, images/s", "DataLoader", "Ratio (spread)")
    row(
        f"[JPEGs of {WIDTH} by {HEIGHT} and {size / 1000:.0f} KB](../bench/{name}.toml)",
        f"{rate(our_runs)} ({our_setup})",
        f"{rate(their_runs)} ({their_setup})",
        spread(ratios(our_runs, their_runs)),
    )
