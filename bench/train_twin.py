"""The PyTorch twin of a benchmark config, which trains for as long as it is asked to."""

import argparse
import csv
import gzip
import math
import os
import tomllib
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import zoo_models
from compare import HERE, find_data
from gpt_twin import Gpt
from onednn_linear import use_onednn
from stretch import serve, time_steps
from twins import Cnn, Mlp

# A longer set is gone through more often, which takes no longer.
MAX_SYNTHETIC = 1024


def read_idx(folder: Path, name: str) -> Tensor:
    plain = folder / name
    with plain.open("rb") if plain.exists() else gzip.open(folder / f"{name}.gz") as file:
        axes = file.read(4)[3]
        shape = [int.from_bytes(file.read(4)) for _ in range(axes)]
        return torch.frombuffer(bytearray(file.read()), dtype=torch.uint8).view(shape)


def read_csv(path: Path, label: str) -> tuple[Tensor, Tensor]:
    rows = list(csv.DictReader(path.read_text().splitlines()))
    labels = torch.tensor([int(row.pop(label)) for row in rows])
    return torch.tensor([[float(cell) for cell in row.values()] for row in rows]), labels


def synthetic_data(data: dict[str, Any]) -> tuple[Tensor, Tensor]:
    length, shape, classes = min(data["length"], MAX_SYNTHETIC), data["shape"], data["classes"]
    if data.get("tokens"):
        return torch.randint(classes, (length, *shape)), torch.randint(classes, (length, *shape))
    images = torch.empty(length, *shape, memory_format=torch.channels_last).uniform_(-1, 1)
    return images, torch.randint(classes, (length,))


def load(config: Path, data: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The whole set in one tensor, normalized before the clock starts."""
    if data["plugin"] == "synthetic":
        return synthetic_data(data)
    if data["plugin"] == "npy":
        arrays = np.load(config.parent / data["path"])
        return torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"])
    if data["plugin"] == "csv":
        inputs, labels = read_csv(config.parent / data["path"], data["label"])
    else:
        folder = find_data(config)
        inputs = read_idx(folder, f"{data['split']}-images-idx3-ubyte").unsqueeze(1).float()
        labels = read_idx(folder, f"{data['split']}-labels-idx1-ubyte").long()
    (normalize,) = data["transforms"]
    return inputs.sub_(normalize["mean"]).div_(normalize["std"]), labels


def build(model: dict[str, Any], shape: torch.Size, classes: int) -> nn.Module:
    settings = {key: value for key, value in model.items() if key != "plugin"}
    twin: nn.Module
    match model["plugin"]:
        case "mlp":
            return Mlp(math.prod(shape), classes, **settings)
        case "gpt":
            return Gpt(shape[0], classes, **settings)
        case "onnx":
            twin = zoo_models.build(Path(model["path"]).stem)
        case "cnn":
            twin = Cnn(shape, classes, **settings)
        case _:
            # Only here, since it would add to the others' memory and launch.
            from torchvision import models

            twin = models.get_model(f"resnet{settings['depth']}", num_classes=classes)
    twin.to(memory_format=torch.channels_last)
    return twin


class Training:
    def __init__(self, path: Path, device: str = "cpu", precision: str = "f32") -> None:
        config = tomllib.loads(path.read_text())
        torch.manual_seed(config["seed"])
        torch.backends.cudnn.benchmark = True
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        torch.backends.cudnn.allow_tf32 = precision == "tf32"
        self.inputs, self.targets = (it.to(device) for it in load(path, config["data"]["train"]))
        classes = config["data"]["train"].get("classes") or int(self.targets.max()) + 1
        self.model = build(config["model"], self.inputs.shape[1:], classes).to(device)
        settings = {key: value for key, value in config["optimizer"].items() if key != "kind"}
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True, **settings)
        self.batch: int = config["train"]["batch"]
        is_bf16 = precision == "bf16"
        self.autocast = torch.autocast(device, torch.bfloat16) if is_bf16 else nullcontext()
        self.loss = self.eager_loss

    def eager_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(self.model(inputs).flatten(0, -2), targets.flatten())

    def backward(self, batch: Tensor) -> None:
        # Of the two, `index_select` is the faster, but it does not keep images channels-last.
        is_plain = self.inputs.is_contiguous()
        inputs = self.inputs.index_select(0, batch) if is_plain else self.inputs[batch]
        with self.autocast:
            loss = self.loss(inputs, self.targets[batch])
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)

    def steps(self) -> Iterator[int]:
        while True:
            order = torch.randperm(len(self.inputs), device=self.inputs.device)
            # Without an epoch's short last batch, there is one shape to compile.
            for batch in order.unfold(0, self.batch, self.batch):
                self.backward(batch)
                self.optimizer.step()
                yield len(batch)

    def speed(self, seconds: float, threads: int, onednn: bool = False) -> float:
        use_onednn(onednn)
        torch.set_num_threads(threads)
        return time_steps(self.steps(), seconds, self.settle)

    def settle(self) -> None:
        """A GPU may still be at work until a value is read back."""
        if not next(self.model.parameters()).sum().isfinite():
            raise SystemExit("the twin's weights are not finite")

    def release(self) -> int:
        """Leaves the GPU's memory to others, and gives its tensors' peak since the last call."""
        if not self.inputs.is_cuda:
            return 0
        peak = torch.cuda.max_memory_allocated()
        self.optimizer.zero_grad()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return peak

    def free_memory(self) -> int:
        """Of the whole GPU."""
        return torch.cuda.mem_get_info()[0] if self.inputs.is_cuda else 0

    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def flop_per_sample(self) -> float:
        from torch.utils.flop_counter import FlopCounterMode

        use_onednn(False)
        # The counter knows the matmuls of plain attention, and not the CPU's fused kernel.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            self.backward(torch.arange(2))
        return float(counter.get_total_flops() / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--compile-for", type=int, metavar="THREADS")
    parser.add_argument("--compile-mode", help="compile in this mode, for a GPU")
    parser.add_argument("--compile-backend", default="inductor")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=["f32", "tf32", "bf16"], default="f32")
    args = parser.parse_args()

    if args.compile_for:
        # The number of threads is written into the compiled code.
        cache = HERE.parent / f"target/inductor/threads-{args.compile_for}"
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    # A twin trains for long, and the tiny gradients that it comes to must not slow it.
    torch.set_flush_denormal(True)
    training = Training(args.config, args.device, args.precision)
    if args.compile_for or args.compile_mode:
        training.loss = torch.compile(
            training.eager_loss,
            fullgraph=args.config.parent.name != "zoo",
            dynamic=False,
            mode=args.compile_mode,
            backend=args.compile_backend,
        )
    serve(
        training.speed,
        training.parameters,
        training.flop_per_sample,
        training.release,
        training.free_memory,
    )


if __name__ == "__main__":
    main()
