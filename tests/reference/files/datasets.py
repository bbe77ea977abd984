"""PyTorch datasets through `trainer.write_shards`, with the tables that it prints."""

import gzip
import io
import subprocess
import sys
import tomllib
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset

from trainer import shards as script

from .case import NUMBERS, gives, put, refused
from .images import picture, planes, tar

PETS = ["dog", "猫", "cat", "10", "cat"]


class Named(list):
    def __init__(self, items, classes):
        super().__init__(items)
        self.classes = classes


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)

    def __len__(self):
        return 1000


def pairs(inputs, targets):
    return list(zip(inputs, targets, strict=True))


def written(dataset, **options):
    with redirect_stdout(io.StringIO()) as printed:
        script.write_shards(dataset, f"shards/{next(NUMBERS)} é", **options)
    return tomllib.loads(printed.getvalue())["data"]["train"]


def numbers(random):
    x, y = torch.tensor(random.normal(size=(5, 2, 3))).float(), torch.tensor([2, 0, 4, 0, -100])
    table = written(TensorDataset(x.requires_grad_(), y), shard_bytes=4000)
    assert len(list(Path(table["path"]).glob("*.tar"))) == 3
    x = x.detach()
    yield gives("tensors", table, input=x.numpy(), target=y.numpy(), classes=list("01234"))
    yield gives("a stream", written(Stream(pairs(x, y))), input=x.numpy(), target=y.numpy())
    yield gives("bare inputs", written(list(x.mT)), input=x.mT.numpy())
    yield gives("bare rows", written([[1, 2], [3, 4]]), input=[[1, 2], [3, 4]])
    yield gives("lone numbers", written([(0.5, True), (2.0, False)]), input=[[0.5], [2]])
    for dtype in torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.uint8, torch.bool:
        typed = (x.abs() * 20).to(dtype)
        yield gives(str(dtype), written(pairs(typed, y)), input=typed.double().numpy())
    sizes = [-3, 0.25, 2**20, 1e-7, 1 / 3]
    yield gives("quantities", written(pairs(x, sizes)), target=np.float32(sizes)[:, None])
    yield gives("rows of them", written(pairs(x, x[:, 0])), target=x[:, 0].numpy(), classes=[])
    yield gives("far classes", written([(x[0], 5000), (x[1], 7)]), target=[5000, 7])

    ids = [random.integers(0, 2**40, length) for length in (3, 1, 5)]
    tags = [row % 4 for row in ids]
    table, lengths = written(pairs(ids, tags)), {"input.lengths": [[3], [1], [5]]}
    yield gives("sequences", table, input=ids, target=tags, **lengths)
    one = written([(ids[0], tags[0])])
    yield gives("one sequence", one, train=table, **{"input.lengths": [[3]]})
    texts = ["né\r\n", " 猫"]
    table = written(pairs(texts, ["pos", "neg"]))
    yield gives("text", table, input=[list(it.encode()) for it in texts], classes=["neg", "pos"])


def classes():
    x = np.eye(4, dtype="f4")
    pets = Named(pairs(x, [4, 0, 2, 1]), PETS)
    train = written(pets)
    yield gives("names", train, target=[4, 0, 2, 1], classes=PETS)
    parts = ConcatDataset([Subset(pets, [3]), Subset(pets, [0])])
    yield gives("hidden names", written(parts), target=[1, 4], classes=PETS)
    yield gives("labels by name", written(Named([(x[0], "10")], PETS)), target=[3], classes=PETS)
    fewer = written(Named(pairs(x[:2], [0, 1]), ["10", "dog"]))
    yield gives("another order", fewer, train=train, target=[3, 0], classes=PETS)
    newer = written(Named([(x[0], 1)], ["dog", "eel"]))
    yield refused("a new name", newer, "0.cls", "no class `eel`", train=train)


def images(random):
    colour = [picture(random, 4 + nth, 6) for nth in range(3)]
    turned = Image.Exif()
    turned[0x112] = 6
    colour[0].info["exif"] = turned.tobytes()
    mixed = [colour[0], colour[1].convert("L"), colour[2].convert("P")]
    yield gives("images", written(pairs(mixed, range(3))), input=list(map(planes, mixed)))
    for mode in "L", "RGBA", "I;16", "F":
        image = colour[0].convert("L").convert(mode)
        expected = np.atleast_3d(image).transpose(2, 0, 1)
        yield gives(f"mode {mode}", written([(image, 0)]), input=[expected])
    masks = [random.integers(0, 2, (image.height, image.width), np.uint8) for image in colour]
    for mode in "P", "1":
        drawn = [Image.fromarray(mask if mode == "P" else mask > 0).convert(mode) for mask in masks]
        table = written(Named(pairs(colour, drawn), ["sky", "sea"]))
        yield gives(f"masks of mode {mode}", table, target=masks, classes=["sky", "sea"])


def dicts(random):
    x = random.normal(size=(2, 3)).astype("f4")
    rows = [{"image": row, "label": 1, "Weight": 0.5, "path": "a.png", "id": {1}} for row in x]
    yield gives("a dict", written(rows, ignore=["id"]), input=x, target=[1, 1], Weight=[0.5, 0.5])
    table = written([{"a": row, "b": -row} for row in x], input_key="b", target_key="a")
    yield gives("other keys", table, input=-x, target=x)
    boxes = [np.ones((count, 4), "f4") for count in (0, 2)]
    rows = pairs(x, [{"boxes": it, "labels": np.arange(len(it))} for it in boxes])
    yield gives("a dict of targets", written(rows), boxes=boxes, target=[[], [0, 1]])
    yield gives("a third part", written([[x[0], 1, 7]]), input=x[:1], target=[1], field2=[7])


def commands():
    put("code/mine.py", "import beside\ndef rows():\n    print('Hi')\n    yield from beside.rows\n")
    for name in "code/beside.py", "maker.py":
        put(
            name,
            "import argparse\nprint(argparse.ArgumentParser().parse_args())\nrows = [(1.5, 1)]",
        )
    Path("empty").mkdir()
    for name, folder in ("code/mine.py:rows", "new/train"), ("maker:rows", "empty"):
        command = [sys.executable, "-m", script.__name__, name, folder, "--table", "data.eval"]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        yield gives(name, tomllib.loads(printed)["data"]["eval"], input=[[1.5]], target=[1])


def array_shards(random):
    """As other tools write them."""

    def npy(array):
        file = io.BytesIO()
        np.save(file, array)
        return file.getvalue()

    def arrays(name, *samples, pack=bytes, **keys):
        members = [
            (f"{nth}.{side}.npy", npy(array))
            for nth, sample in enumerate(samples)
            for side, array in zip("xy", sample, strict=False)
        ]
        put(f"{name}/0.tar", pack(tar(members)))
        return {"plugin": "webdataset", "path": name, "input": "x.npy", "label": "y.npy", **keys}

    x, y = random.normal(size=(2, 3, 4)).astype(">f4"), np.array([[0, 3, -100], [1, 1, 0]], "i2")
    pair, expected = list(zip(x, y, strict=True)), {"input": x, "target": y}
    for name, pack in ("arrays", bytes), ("packed", gzip.compress):
        yield gives(name, arrays(name, *pair, pack=pack), classes=list("0123"), **expected)
    yield gives("whole quantities", arrays("whole", *pair, task="regression"), classes=[], target=y)
    yield refused("Fortran order", arrays("turned", (x[0].T, y[0])), "0.x.npy", "Fortran")
    yield refused("two types", arrays("types", pair[0], (y[1], y[1])), "1.x.npy", "int64")
    yield refused("no array", arrays("lacking", pair[0], (x[1],)), "1 has no file (.y.npy)")
    yield refused("an odd field", arrays("odd", *pair, fields=["png"]), "NAME.npy")
    put("few/names.json", '["a", "b"]')
    few, log = arrays("few", *pair, classes="names.json"), ["class 3", "only 2", "skipped"]
    yield gives("few names", few, classes=["a", "b"], log=log, target=y[1:])


def check_refusals():
    def interrupted():
        yield x, 0
        raise KeyboardInterrupt

    x, grey = np.zeros(2, "f4"), Image.new("L", (2, 2))
    before = set(Path("shards").iterdir())
    for dataset, message in [
        ([], "no items"),
        (3, "__getitem__"),
        (DataLoader([x]), "pass its .dataset"),
        ([x, x + 1j], "item 1, `input`: ndarray of complex64"),
        ([x, x + np.nan], "item 1, `input`: it holds nan"),
        ([np.array([2**63], "u8")], "9223372036854775808"),
        ([x, x[None]], "floats with 2 dimensions, and in item 0 floats with 1"),
        ([x, x.astype(int)], "integers"),
        ([grey, grey.convert("RGBA")], "mode RGBA"),
        ([((x, x[:1]), 0)], "no array of one shape"),
        ([(x, 0), (x, None)], "item 1 has ['input']"),
        ([(x, 1), (x, -1)], "item 1, `target`: -1 is not a class"),
        (Named([(x, 5)], PETS), "5 is not a class from 0 to 4"),
        ([{"a": x, "b": 1}], "which of ['a', 'b'] is the input"),
        ([{"x": x, "when": Path()}], "`when`: PosixPath cannot be stored"),
        ([{"x": x, "a/b": 1}], "a name has only"),
        (interrupted(), "KeyboardInterrupt"),
    ]:
        try:
            said = written(dataset, shard_bytes=1)
        except (script.ShardError, KeyboardInterrupt) as error:
            said = f"{type(error).__name__}: {error}"
        assert message in said, said
        assert set(Path("shards").iterdir()) == before, message
    try:
        said = script.write_shards([x], "shards")
    except script.ShardError as error:
        said = str(error)
    assert "is there already" in said


def cases(random):
    yield from numbers(random)
    yield from classes()
    yield from images(random)
    yield from dicts(random)
    yield from commands()
    yield from array_shards(random)
    check_refusals()
