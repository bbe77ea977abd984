"""Writes a PyTorch Dataset out as tar shards, and prints the table that has `trainer` read them.

    python -m trainer.shards my_data.py:train_set shards/train
    python -m trainer.shards my_package.data:make_eval_set shards/eval --table data.eval

Or `from trainer import write_shards`.
"""

import argparse
import importlib.util
import io
import json
import os
import re
import runpy
import shutil
import sys
import tarfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset

# The keys of a dict that are tried, in this order.
INPUTS = ("input", "x", "inputs", "image", "img", "pixel_values", "input_ids", "features", "text")
TARGETS = ("target", "y", "targets", "label", "labels", "mask")
# These are the trainer's.
NO_CLASS = -100
MAX_CLASSES = 1 << 18
MAX_DIMS = 7

Item = Any


class ShardError(Exception):
    """What cannot be stored, and what to do about it."""


class File(NamedTuple):
    extension: str
    contents: bytes
    # What must be the same in every item.
    kind: str


def write_shards(
    dataset: Item,
    folder: str | os.PathLike[str],
    *,
    input_key: str | None = None,
    target_key: str | None = None,
    ignore: Collection[str] = (),
    table: str = "data.train",
    shard_bytes: int = 256 << 20,
) -> str:
    """Prints the table for the config, and returns it. `folder` appears only once it is whole."""
    final = Path(folder).resolve()
    if final.exists() and (not final.is_dir() or final.is_mount() or any(final.iterdir())):
        raise ShardError(f"{folder} is there already; name a new folder")
    encoder = Encoder(class_names(dataset), input_key, target_key, ignore)
    # The trainer skips hidden names, should this process be killed.
    partial = final.with_name(f".{final.name}.partial-{os.getpid()}")
    partial.mkdir(parents=True)
    try:
        # Only the table goes to stdout, so that it can be appended to a config.
        with redirect_stdout(sys.stderr):
            write_tars(map(encoder.encode, items(dataset)), partial, shard_bytes)
        keys = {"plugin": "webdataset", "path": os.fspath(folder), **encoder.finish(partial)}
        for path in partial.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        if final.exists():
            final.rmdir()
        partial.rename(final)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()]
    text = "\n".join([f"[{table}]", *lines])
    print(f"Wrote {encoder.count} samples. Put this in the config:", file=sys.stderr)
    print(text)
    return text


def items(dataset: Item) -> Iterable[Item]:
    if isinstance(dataset, DataLoader):
        raise ShardError("a DataLoader gives batches; pass its .dataset")
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, Mapping | str):
        raise ShardError(f"a {type(dataset).__name__} is not a dataset; pass one split of it")
    if is_indexed and not isinstance(dataset, IterableDataset):
        return (dataset[index] for index in range(len(dataset)))
    if isinstance(dataset, Iterable):
        return dataset
    raise ShardError(f"a {type(dataset).__name__} needs __getitem__ and __len__, or __iter__")


def class_names(dataset: Item) -> list[str] | None:
    """Also those that a Subset or a ConcatDataset hides."""
    names = getattr(dataset, "classes", None)
    if isinstance(names, np.ndarray | torch.Tensor):
        names = names.tolist()
    if isinstance(names, Sequence) and names:
        # torchvision's ImageNet has several names for each.
        return [", ".join(map(str, it)) if isinstance(it, tuple) else str(it) for it in names]
    if hasattr(dataset, "dataset"):
        return class_names(dataset.dataset)
    parts = [class_names(part) for part in getattr(dataset, "datasets", [])]
    return parts[0] if parts and all(part == parts[0] for part in parts) else None


def write_tars(samples: Iterator[list[File]], folder: Path, shard_bytes: int) -> None:
    numbered = enumerate(samples)
    for shard, first in enumerate(numbered):
        with tarfile.open(folder / f"{shard:06}.tar", "w") as archive:
            for number, files in chain([first], numbered):
                for file in files:
                    member = tarfile.TarInfo(f"{number}.{file.extension}")
                    member.size = len(file.contents)
                    archive.addfile(member, io.BytesIO(file.contents))
                if archive.offset >= shard_bytes:
                    break


def is_image(value: Item) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def as_array(value: Item) -> NDArray[Any]:
    """Numbers that the trainer can hold, in the type that they came in if NumPy has it."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        if value.is_floating_point() and value.dtype not in (torch.float16, torch.float64):
            value = value.float()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ShardError(f"it is no array of one shape ({error})") from error
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        what = f"{type(value).__name__} of {array.dtype}" if array.ndim else type(value).__name__
        raise ShardError(f"{what} cannot be stored; give real numbers, an image or a string")
    if array.ndim > MAX_DIMS:
        raise ShardError(f"it has {array.ndim} dimensions, and can have {MAX_DIMS}")
    if array.dtype.kind == "f":
        with np.errstate(over="ignore"):
            unfit = ~np.isfinite(array.astype(np.float32))
    else:
        unfit = array.astype(np.int64) < 0 if array.dtype == np.uint64 else np.zeros((), bool)
    if unfit.any():
        raise ShardError(f"it holds {array[unfit][0]}, which is not a finite float32 or an int64")
    # Pillow's booleans are bytes of 255.
    return array.view(np.uint8).clip(max=1) if array.dtype == bool else array


def array_file(name: str, array: NDArray[Any]) -> File:
    whole = "uint8" if array.dtype == np.uint8 else "integers"
    numbers = "floats" if array.dtype.kind == "f" else whole
    buffer = io.BytesIO()
    np.save(buffer, np.asarray(array, order="C"))
    return File(f"{name}.npy", buffer.getvalue(), f"{numbers} with {array.ndim} dimensions")


def pixels(image: Item) -> NDArray[Any]:
    """Channels first, if there are several."""
    array = as_array(image)
    return array.transpose(2, 0, 1) if array.ndim == 3 else array


class Encoder:
    """Turns items into files, and learns from them what the config must say."""

    def __init__(
        self,
        classes: list[str] | None,
        input_key: str | None,
        target_key: str | None,
        ignore: Collection[str],
    ) -> None:
        self.classes = classes
        self.places = {name: place for place, name in enumerate(classes or [])}
        self.keys = {"input": input_key, "target": target_key}
        self.ignore = {ignore} if isinstance(ignore, str) else set(ignore)
        self.count = 0
        self.first: dict[str, File] = {}
        self.has_colour = False
        self.is_regression = False
        self.has_words = False
        self.largest = 0
        # It matters only if no later label shows that this is regression.
        self.bad_class: str | None = None

    def encode(self, item: Item) -> list[File]:
        files: dict[str, File] = {}
        place = f"item {self.count}"
        try:
            for name, value in self.fields(item).items():
                place = f"item {self.count}, `{name}`"
                files[name] = self.file(name, value)
                first = self.first.get(name, files[name])
                if first.kind != files[name].kind:
                    raise ShardError(f"it is {files[name].kind}, and in item 0 {first.kind}")
        except (ShardError, UnicodeError) as error:
            raise ShardError(f"{place}: {error}") from error
        self.first = self.first or files
        if files.keys() != self.first.keys():
            raise ShardError(f"item {self.count} has {list(files)}, and item 0 {list(self.first)}")
        self.count += 1
        return list(files.values())

    def fields(self, item: Item) -> dict[str, Item]:
        """`input`, `target` and the rest, by the names that the trainer will give them."""
        # A list of numbers is one array; any other list is taken as a tuple.
        is_row = isinstance(item, list) and all(np.isscalar(part) for part in item[:1])
        parts = item if isinstance(item, tuple | list) and not is_row else (item,)
        pairs: list[tuple[str, Item]] = []
        for nth, part in enumerate(parts):
            if isinstance(part, Mapping):
                pairs += [(str(key), value) for key, value in part.items()]
            else:
                pairs.append((("input", "target")[nth] if nth < 2 else f"field{nth}", part))
        pairs = [pair for pair in pairs if pair[0] not in self.ignore and pair[1] is not None]
        named = dict(pairs)
        if len({name.lower() for name in named}) < len(pairs):
            raise ShardError(f"two of {[name for name, _ in pairs]} have one name")
        for role, usual in ("input", INPUTS), ("target", TARGETS):
            key = self.keys[role] or next((key for key in usual if key in named), None)
            if key in named and (key == role or role not in named):
                named[role] = named.pop(key)
            elif key in named:
                raise ShardError(f"`{role}` is in the way of `{key}`; list it under --ignore")
            elif key or role == "input":
                raise ShardError(f"say which of {list(named)} is the {role}, with --{role}-key")
        return named

    def file(self, name: str, value: Item) -> File:
        if name == "target":
            return self.target(value)
        if not re.fullmatch(r"[\w-]+", name):
            raise ShardError("a name has only letters, digits, _ and -; rename or --ignore it")
        if isinstance(value, str):
            return File(f"{name}.txt", value.encode(), "a string")
        if is_image(value) and name == "input":
            return self.image(value)
        return array_file(name, pixels(value) if is_image(value) else as_array(value))

    def image(self, image: Item) -> File:
        if image.mode not in ("1", "L", "P", "RGB"):
            array = pixels(image)
            file = array_file("input", array if array.ndim == 3 else array[None])
            return file._replace(kind=f"an image of mode {image.mode}")
        plain = image.convert("L" if image.mode in ("1", "L") else "RGB")
        # The trainer would turn it by its EXIF, which the Dataset did not.
        plain.info = {}
        self.has_colour |= plain.mode == "RGB"
        buffer = io.BytesIO()
        plain.save(buffer, "PNG", compress_level=1)
        return File("png", buffer.getvalue(), "a grey or RGB image")

    def target(self, value: Item) -> File:
        if isinstance(value, str) and not self.classes:
            if not value.strip() or value.lstrip().startswith("{"):
                raise ShardError(f"{value!r} cannot name a class")
            self.has_words = True
            return File("cls", value.encode(), "a string")
        if isinstance(value, str) and value not in self.places:
            raise ShardError(f"{value!r} is not among the dataset's classes")
        value = self.places[value] if isinstance(value, str) else value
        array = pixels(value) if is_image(value) else as_array(value)
        if array.dtype.kind == "f":
            self.is_regression = True
        elif (classes := array[array != NO_CLASS]).size:
            low, high = int(classes.min()), int(classes.max())
            self.largest = max(self.largest, high)
            most = len(self.classes) if self.classes else MAX_CLASSES
            if (low < 0 or high >= most) and not self.bad_class:
                self.bad_class = (
                    f"item {self.count}, `target`: {low if low < 0 else high} is not a class from "
                    f"0 to {most - 1}, or {NO_CLASS} for none; for regression, give floats"
                )
        if array.ndim == 0:
            return File("cls", repr(array.item()).encode(), "one number")
        return array_file("target", array)

    def finish(self, folder: Path) -> dict[str, Item]:
        """Writes the classes, and gives the plugin's keys."""
        if not self.count:
            raise ShardError("the dataset has no items")
        others = {name: file.extension for name, file in self.first.items()}
        keys: dict[str, Item] = {"input": others.pop("input")}
        if keys["input"] == "png":
            keys["channels"] = 3 if self.has_colour else 1
        if "target" in others:
            keys["label"] = others.pop("target")
            if self.is_regression or self.has_words:
                keys["task"] = "regression" if self.is_regression else "classification"
            elif self.bad_class:
                raise ShardError(self.bad_class)
            else:
                keys["classes"] = "classes.json"
                names = self.classes or [str(number) for number in range(self.largest + 1)]
                (folder / "classes.json").write_text(json.dumps(names))
        return {**keys, "fields": list(others.values())} if others else keys


def find_dataset(source: str) -> Item:
    place, _, name = source.rpartition(":")
    if not place:
        raise ShardError(f"write {source} as FILE.py:NAME or MODULE:NAME")
    is_file = place.endswith(".py")
    sys.path.insert(0, str(Path(place).parent.resolve() if is_file else Path.cwd()))
    if not (Path(place).is_file() if is_file else importlib.util.find_spec(place.split(".")[0])):
        raise ShardError(f"there is no {'file' if is_file else 'module'} {place}")
    # The user's code may read the command line for itself.
    sys.argv = [place]
    names = runpy.run_path(place) if is_file else vars(importlib.import_module(place))
    if name not in names:
        raise ShardError(f"{place} has no `{name}`")
    found = names[name]
    is_dataset = not isinstance(found, type) and hasattr(found, "__getitem__")
    return found() if callable(found) and not is_dataset else found


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m trainer.shards", description="Writes a PyTorch Dataset out as tar shards."
    )
    parser.add_argument("source", help="FILE.py:NAME or MODULE:NAME: a dataset, or what makes one")
    parser.add_argument("folder", help="a new or empty folder")
    parser.add_argument("--input-key", help="the key of the input, if items are dicts")
    parser.add_argument("--target-key", help="the key of the target, if items are dicts")
    parser.add_argument("--ignore", nargs="+", default=(), metavar="KEY", help="keys to leave out")
    parser.add_argument("--table", default="data.train", help="the name of the table to print")
    options = vars(parser.parse_args())
    try:
        with redirect_stdout(sys.stderr):
            dataset = find_dataset(options.pop("source"))
        write_shards(dataset, **options)
    except ShardError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
