"""Holds what `trainer plugin call` has written to NumPy and PyTorch. The argument is a function."""

import contextlib
import sqlite3
import sys
import wave
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image


def made():
    arrays = np.load("made.npz")
    return {name: it if it.dtype.kind == "U" else torch.tensor(it) for name, it in arrays.items()}


def scores():
    output = 5 * np.random.default_rng(0).normal(size=(6, 10)).astype(np.float32)
    np.savez_compressed("given.npz", output=np.asfortranarray(output), target=[3, 0, -100, 9, 3, 1])


def loss():
    given, found = np.load("given.npz"), made()
    output = torch.tensor(given["output"], requires_grad=True)
    total = F.cross_entropy(output, torch.tensor(given["target"]), reduction="sum")
    total.backward()
    torch.testing.assert_close(found["totals/loss"], total.detach())
    torch.testing.assert_close(found["gradients/loss/output"], output.grad)
    assert found["totals/count"] == 5


def model():
    found = made()
    x = found["batch/input"].flatten(1)
    for layer in range(3):
        weight, bias = (found[f"parameters/layers.{layer}.{it}"] for it in ["weight", "bias"])
        x = F.linear(x.relu() if layer else x, weight, bias)
    torch.testing.assert_close(found["outputs/output"], x)


def boxes():
    """The picture has the image's own pixels, and a colour that the image lacks."""
    image = made()["dataset/input"][0].permute(1, 2, 0).flatten(0, 1).tolist()
    picture = np.asarray(Image.open("made.png").convert("RGB")).reshape(-1, 3).tolist()
    own, shown = ({tuple(pixel) for pixel in pixels} for pixels in [image, picture])
    assert len(own & shown) > 0.8 * len(own) and shown - own


def log_mel():
    from transformers.audio_utils import mel_filter_bank

    found = made()
    filters = torch.tensor(mel_filter_bank(257, 40, 0, 8000, 16000)).float()
    for row, name in enumerate(found["names"]):
        with wave.open(str(name)) as file:
            clip = torch.tensor(np.frombuffer(file.readframes(file.getnframes()), np.int16)) / 32768
        window = torch.hann_window(512)
        spectrum = torch.stft(clip, 512, 160, window=window, center=False, return_complex=True)
        wanted = (spectrum.abs().square().T @ filters + 1e-6).log()
        assert found["transforms.0/input.lengths"][row, 0] == len(wanted)
        bands = found["transforms.0/input"][row, : len(wanted)]
        torch.testing.assert_close(bands, wanted, atol=2e-3, rtol=0)


def database():
    rows = [line.split() for line in Path("points.txt").read_text().splitlines()]
    with contextlib.closing(sqlite3.connect("points.db")) as points, points:
        points.execute("create table points (x real, y real, label text)")
        points.executemany("insert into points values (?, ?, ?)", rows)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
