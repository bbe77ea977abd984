"""Has PyTorch save one model's weights in many ways, and prints what each file must give."""

import argparse
import json
import os
import pickle
import struct
import sys
import warnings
import zipfile
from collections import OrderedDict, defaultdict
from fractions import Fraction
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.torch import save_file

from twins import Cnn

LEGACY = {"_use_new_zipfile_serialization": False}
WEIGHT, BIAS = "layers.0.weight", "layers.0.bias"


class Settings(dict):
    """As Lightning's AttributeDict."""


class Marked(torch.Tensor):
    pass


class Touch:
    """Unpickling it makes the folder `executed`."""

    def __reduce__(self):
        return os.mkdir, (str(Path("executed").resolve()),)


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def model():
    torch.manual_seed(0)
    net = Cnn([1, 8, 8], 10, [3, 4], 3, [6], batch_norm=True)
    net(torch.randn(4, 1, 8, 8))
    return net


def saved(name, contents, **options):
    torch.save(contents, name, **options)
    return name


def gives(file, state, key=None, advised=False):
    """`advised`: without the key it is refused, with a line that mends it."""
    plain = {n: t.detach().float() if t.is_floating_point() else t for n, t in state.items()}
    save_file({name: t.contiguous().clone() for name, t in plain.items()}, f"{file}.expected")
    return {"file": file, "key": key, "advised": advised}


def refused(file, *error, key=None):
    return {"file": file, "key": key, "error": error}


def changed(state, change):
    return {name: change(t) if t.is_floating_point() else t for name, t in state.items()}


def views(state):
    """All in one storage, each with gaps and in another order, across the ends of 1 MiB reads."""
    storage, laid = torch.full((1 << 20,), torch.nan), {}
    ends = iter([1, 2, 3])
    for nth, (name, tensor) in enumerate(state.items()):
        start = (next(ends) << 18) - 11 if tensor.dim() > 1 and nth < 16 else 2000 * nth + 1
        order = torch.randperm(tensor.dim()).tolist()
        room = storage[start:][: 2 * tensor.numel()][:: 1 + nth % 2][: tensor.numel()]
        view = room.view([tensor.shape[axis] for axis in order]).permute(np.argsort(order).tolist())
        laid[name] = view.copy_(tensor) if tensor.is_floating_point() else tensor
    return laid


def tensors(net, state):
    tied = {**state, "norms.0.bias": state["convs.0.bias"], BIAS: torch.ones(1).expand(6)}
    turned = changed(state, lambda t: t.to(memory_format=torch.channels_last) if t.dim() > 3 else t)
    assert not turned["convs.1.weight"].is_contiguous()
    variants = {
        "plain": state,
        "views": views(state),
        "tied": tied,
        "channels-last": turned,
        "parameters": net.state_dict(keep_vars=True),
        "half": changed(state, torch.Tensor.half),
        "bfloat16": changed(state, torch.Tensor.bfloat16),
        "double": changed(state, lambda t: t.double() / 3),
        "bool": {**state, "norms.0.running_var": torch.tensor([True, False, True])},
    }
    for name, variant in variants.items():
        expected = {n: t.float() if t.dtype == torch.bool else t for n, t in variant.items()}
        yield gives(saved(f"{name}.pt", variant), expected)
        yield gives(saved(f"{name}.pth", variant, **LEGACY), expected)

    count = {"norms.0.num_batches_tracked": torch.tensor(1, dtype=torch.uint16)}
    yield gives(saved("newer-type.pt", {**state, **count}), state)
    marked = changed(state, lambda t: t.as_subclass(Marked))
    marked[BIAS] = torch.nn.Parameter(state[BIAS])
    marked[BIAS].note = "no decay"
    yield gives(saved("subclass.pt", marked), state)
    with mock.patch("torch.serialization.location_tag", return_value="cuda:3"):
        yield gives(saved("cuda.bin", state), state)
    assert b"cuda:3" in Path("cuda.bin").read_bytes()
    with mock.patch("torch.utils.serialization.config.save.compute_crc32", False):
        yield gives(saved("unchecked.pt", state), state)
    with mock.patch("zipfile.ZIP64_LIMIT", 1):
        yield gives(rezipped("zip64.pt"), state)

    # As PyTorch 0.3 wrote it under Python 2.
    old = [
        [name, Call(torch._utils._rebuild_tensor, t.__reduce_ex__(2)[1][:4])]
        for name, t in state.items()
    ]
    yield gives(saved("python2.pth", Call(OrderedDict, (old,)), **LEGACY), state)


def nested(net, state):
    optimizer = torch.optim.Adam(net.parameters(), lr=0)
    net.eval()(torch.randn(4, 1, 8, 8)).sum().backward()
    optimizer.step()
    loop = []
    loop.append((loop,))
    checkpoint = {
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(lr=0.1, out=Path("runs")),
        "best": np.float64(0.5),
        "odd": [{1}, frozenset({2}), b"\xff", bytearray(3), 2**80, -7, Fraction(1, 3), loop, None],
        "history": [0.5] * 300_000,
        "hyper_parameters": Settings(width=defaultdict(list), kind=torch.nn.ReLU),
        "others": [torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.cfloat), np.eye(2)],
        "trap": Touch(),
        "state_dict": state,
    }
    for protocol in 2, 4, 5:
        for ending, options in ("ckpt", {}), ("pth.tar", LEGACY):
            file = saved(f"{protocol}.{ending}", checkpoint, pickle_protocol=protocol, **options)
            yield gives(file, state, "state_dict", advised=True)
    yield gives(saved("beside.pt", {**state, "epoch": 3, "trap": Touch()}), state)
    for name, contents, key in [
        ("loss.pt", {"loss": torch.ones(()), "model": state}, "model"),
        ("deep.pt", {"ema": {"v1.0": Settings(state)}, "em": 0}, "ema.v1.0"),
        ("list.pt", [7, {3: state}], "1.3"),
    ]:
        yield gives(saved(name, contents), state, key, advised=True)
    yield refused("2.ckpt", "no key `model`", "tensors in `state_dict`: 18", key="model")
    yield refused("2.ckpt", "`args` is an object made by `argparse.Namespace`", key="args")
    yield refused("plain.pt", "no key `model`", "To load its top level", key="model")
    yield refused("plain.pt.expected", "has no `key`", key="model")


def no_weights(net, state):
    for name, options in ("module.pt", {}), ("module.pth", LEGACY):
        yield refused(saved(name, net, **options), "nn.Module", "False).state_dict(), NEW)")
    for key in None, "model":
        yield refused(saved("holder.pt", {"model": net}), '["model"].state_dict()', key=key)
    torch.jit._trace.trace(net.layers[0], torch.zeros(16)).save("script.pt")
    yield refused("script.pt", "TorchScript", "torch.jit.load(")
    yield refused(saved("one.pt", state[BIAS]), "is one tensor")
    yield refused(saved("trap.pt", Touch()), "mkdir`, not a state_dict")
    yield refused(saved("arrays.pt", {BIAS: np.zeros(6)}), "no tensors", "a NumPy value")
    weight = state[WEIGHT]
    for nth, (value, what) in enumerate(
        [
            (Touch(), "is an object made by"),
            (weight.to_sparse(), "is a sparse tensor"),
            (weight.to("meta"), "is a tensor on the meta device"),
            (torch._neg_view(weight), "is an object"),
            (weight.to(torch.float8_e4m3fn), "is float8_e4m3fn"),
            (weight > 0, "is BOOL"),
            (weight * torch.nan, "holds NaN"),
            (torch.ones(30).unfold(0, 16, 2)[:6], "is a view whose rows overlap"),
        ]
    ):
        yield refused(saved(f"odd{nth}.pt", {**state, WEIGHT: value}), f"`{WEIGHT}` {what}")


def rezipped(name, replaced=None, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile("plain.pt") as old, zipfile.ZipFile(name, "w", compression) as new:
        for entry in old.namelist():
            contents = (replaced or {}).get(entry.split("/", 1)[1], old.read(entry))
            if contents is not None:
                new.writestr(entry, contents)
    return name


def put(name, contents):
    Path(name).write_bytes(contents)
    return name


def damaged(state):
    whole, old = Path("plain.pt").read_bytes(), Path("plain.pth").read_bytes()
    values = state[WEIGHT].numpy().tobytes()
    yield refused(put("cut.pt", whole[:-30]), "truncated")
    yield refused(put("cut.pth", old[:-1]), "truncated")
    yield refused(put("early.pth", old[:400]), "truncated")
    yield refused(put("longer.pth", old + b"\n"), "and its pickle says")
    yield refused(put("bit.pt", whole.replace(values, values[4:] + values[:4])), WEIGHT, "checksum")
    yield refused(put("name.pt", whole.replace(b"norms", b"forms")), "data.pkl", "checksum")
    yield refused(rezipped("lacking.pt", {"data/0": None}), "no entry `data/0`")
    yield refused(rezipped("short.pt", {"data/0": bytes(4)}), "reaches past its storage")
    yield refused(rezipped("big.pt", {"byteorder": b"big"}), "big-endian")
    yield refused(rezipped("packed.pt", compression=zipfile.ZIP_DEFLATED), "is compressed")
    end = whole.rindex(b"PK\x06\x06") + 40
    vast = whole[:end] + struct.pack("<Q", 1 << 60) + whole[end + 8 :]
    yield refused(put("directory.pt", vast), "zip directory is over 32MiB")
    # Nothing reads the storages of other keys, so their damage goes unseen.
    spoilt = Path(saved("unread.pt", {"model": state, "other": torch.ones(99)})).read_bytes()
    ones = struct.pack("<f", 1) * 99
    assert ones in spoilt
    yield gives(put("unread.pt", spoilt.replace(ones, bytes(len(ones)))), state, "model")


def past_limits(state):
    doubling = b"]" + b"q\x00h\x00\x86" * 1000
    for nth, (program, error) in enumerate(
        [
            (b"]" + b"\x85" * 1_000_000, "is a list"),
            (doubling, "is a list"),
            (b"N" * 5_000_001, "over 5000000 operations"),
            (b"Nr\xff\xff\xff\xff", "is None"),
            (b"\x8d" + b"\xff" * 8, "truncated"),
            (b"h\x07", "byte 2 of its pickle"),
            (pickle.dumps(dict.fromkeys(range(100_001)), 2)[2:-1], "over 100000 names"),
            (pickle.dumps({"n" * 1001: 0}, 2)[2:-1], "up to 1000 bytes"),
        ]
    ):
        yield refused(rezipped(f"limit{nth}.pt", {"data.pkl": b"\x80\x02" + program + b"."}), error)
    rebuild, (storage, *_) = state[WEIGHT].__reduce_ex__(2)
    for nth, (offset, shape, strides, error) in enumerate(
        [
            (1, (6, 16), (16, 1), "reaches past"),
            (0, (6, 16), (2**63 - 1, 2**62), "reaches past"),
            (95, (6, 16), (-16, -1), "not a plain tensor"),
            (0, (6, 16), (1,), "not a plain tensor"),
            (0, (2**62, 2**62), (0, 0), "misshapen"),
        ]
    ):
        view = Call(rebuild, (storage, offset, shape, strides, False, {}))
        yield refused(saved(f"strides{nth}.pt", {**state, WEIGHT: view}), WEIGHT, error)


def cases():
    net = model()
    state = net.state_dict()
    yield from tensors(net, state)
    yield from nested(net, state)
    yield from no_weights(net, state)
    yield from damaged(state)
    yield from past_limits(state)

    # The trap works.
    torch.load("trap.pt", weights_only=False)
    Path("executed").rmdir()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    json.dump(list(cases()), sys.stdout)
