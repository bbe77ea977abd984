"""Times `trainer` beside its PyTorch twins on one GPU, in each precision.

It needs a Python with PyTorch, whose NVIDIA libraries it lends to `trainer`, and nothing else: the
images are noise in Fashion-MNIST's shape. The twins run eagerly, with their data on the GPU.
"""

import argparse
import os
import random
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from compare import (
    CORES,
    HERE,
    Bench,
    add_common_arguments,
    heading,
    mebibytes,
    peak,
    rate,
    ratios,
    row,
    spread,
)
from ours import trainer_side
from theirs import serving

NETS = ["mlp", "cnn"]
PRECISIONS = ["f32", "tf32", "bf16"]
SAMPLES, SIDE, CLASSES = 60_000, 28, 10


def write_idx(path: Path, shape: list[int], elements: bytes) -> None:
    sizes = b"".join(size.to_bytes(4) for size in shape)
    path.write_bytes(bytes([0, 0, 8, len(shape)]) + sizes + elements)


def write_noise(folder: Path) -> None:
    chance = random.Random(0)
    images = chance.randbytes(SAMPLES * SIDE * SIDE)
    labels = bytes(chance.choices(range(CLASSES), k=SAMPLES))
    write_idx(folder / "train-images-idx3-ubyte", [SAMPLES, SIDE, SIDE], images)
    write_idx(folder / "train-labels-idx1-ubyte", [SAMPLES], labels)


def lend_libraries() -> None:
    wheels = sorted(Path(sysconfig.get_path("platlib")).glob("nvidia/*/lib"))
    folders = [os.environ.get("LD_LIBRARY_PATH"), *map(str, wheels)]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))


def compare_net(bench: Bench, net: str, precision: str, device: str = "cuda") -> None:
    config = HERE / f"{net}.toml"
    command = bench.command(config, f"--set=train.precision={precision}", device=device)
    flags = [f"--device={device}", f"--precision={precision}"]
    with serving("train_twin.py", str(config), *flags) as twin:
        ours, theirs = bench.take_turns(trainer_side(command), twin.side(threads=CORES))
    memory = f"{mebibytes(peak(ours))} to {mebibytes(peak(theirs))}"
    row(f"{net} in {precision}", rate(ours), rate(theirs), spread(ratios(ours, theirs)), memory)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./x bench gpu", description=__doc__)
    parser.add_argument("net", nargs="?", choices=NETS, help="both, unless one is named")
    add_common_arguments(parser)
    parser.add_argument("--precision", choices=PRECISIONS, help="all, unless one is named")
    args = parser.parse_args()

    bench = Bench(args.trainer.resolve(), args.rounds, args.seconds)
    lend_libraries()
    subprocess.run([bench.trainer, "doctor"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        write_noise(Path(folder))
        os.environ["FASHION_MNIST_DIR"] = folder
        heading("Workload", "trainer, samples/s", "PyTorch", "Ratio (spread)", "Peak host memory")
        for net in [args.net] if args.net else NETS:
            for precision in [args.precision] if args.precision else PRECISIONS:
                compare_net(bench, net, precision)


if __name__ == "__main__":
    main()
