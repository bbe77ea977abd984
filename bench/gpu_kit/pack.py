"""Puts the kit together in a folder."""

import argparse
import gzip
import shutil
from importlib import metadata
from pathlib import Path

from compare import HERE, find_data

from . import idx

ROOT = HERE.parent
LARGEST = 50 << 20
IMAGES = {"train": 3000, "t10k": 1000}
FILES = [
    *(f"bench/{name}.py" for name in ["compare", "measure", "stretch", "theirs"]),
    *(f"bench/{name}.py" for name in ["gpt_twin", "train_twin", "twins"]),
    *(f"bench/{name}.py" for name in ["onednn_linear", "zoo_models"]),
    *(f"bench/faults/{name}.py" for name in ["__init__", "events", "job", "session"]),
    *(f"bench/{name}.toml" for name in ["gpt2", "mlp", "resnet50"]),
    *(f"examples/{name}.toml" for name in ["digits", "fashion-cnn", "fashion-mlp"]),
    "LICENSE",
]
# What the package needs that PyTorch does not bring.
LIBRARIES = ["cloudpickle", "safetensors", "tomli-w", "tqdm"]
CREDIT = """The first images of Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf.
Copyright 2017 Zalando SE, under the MIT licence: https://github.com/zalandoresearch/fashion-mnist
"""


def read(folder: Path, name: str) -> bytes:
    plain, packed = folder / name, folder / f"{name}.gz"
    return plain.read_bytes() if plain.exists() else gzip.decompress(packed.read_bytes())


def pack_images(into: Path) -> None:
    source = find_data(HERE / "mlp.toml")
    into.mkdir()
    (into / "README").write_text(CREDIT)
    for split, count in IMAGES.items():
        images = read(source, f"{split}-images-idx3-ubyte")[16:][: count * idx.SIDE**2]
        labels = read(source, f"{split}-labels-idx1-ubyte")[8:][:count]
        idx.write(into, split, images, labels, level=9)


def pack_libraries(into: Path) -> None:
    for file in (it for name in LIBRARIES for it in metadata.files(name) or []):
        if not {"..", "__pycache__"} & set(file.parts):
            (into / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file.locate(), into / file)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./x gpu-kit", description=__doc__)
    parser.add_argument("--trainer", type=Path, required=True)
    parser.add_argument("--hiccup", type=Path, required=True)
    args, kit = parser.parse_args(), ROOT / ".gpu"

    shutil.rmtree(kit, ignore_errors=True)
    left_out = shutil.ignore_patterns("__pycache__", "pack.py", "run")
    for folder in ["bench/gpu_kit", "examples/digits", "python"]:
        shutil.copytree(ROOT / folder, kit / folder, ignore=left_out)
    for name in FILES:
        (kit / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, kit / name)
    for name, built in ("trainer", args.trainer), ("hiccup.wasm", args.hiccup):
        (kit / f"{name}.gz").write_bytes(gzip.compress(built.read_bytes(), 6, mtime=0))
    pack_images(kit / "fashion-mnist")
    pack_libraries(kit / "python")

    size = sum(path.stat().st_size for path in kit.rglob("*"))
    if size >= LARGEST:
        raise SystemExit(
            f"error: the kit takes {size / 2**20:.1f} MiB, and may take {LARGEST >> 20}"
        )
    # Last, so that a kit that is not whole cannot be run.
    shutil.copy(HERE / "gpu_kit/run", kit)
    print(f"{kit.name}: {size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
