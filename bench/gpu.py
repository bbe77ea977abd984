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

from compare import HERE, NETS, add_common_arguments, take_turns, trainer_command, twin_command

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


def main() -> None:
    parser = argparse.ArgumentParser(prog="./x bench gpu", description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--precision", choices=PRECISIONS, help="all, unless one is named")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()

    lend_libraries()
    subprocess.run([args.trainer, "doctor"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder)
        write_noise(data)
        for net in [args.net] if args.net else NETS:
            config = HERE / f"{net}.toml"
            for precision in [args.precision] if args.precision else PRECISIONS:
                print(f"\n{net} in {precision}: median of {args.rounds} rounds", flush=True)
                ours = trainer_command(args.trainer, config, data, "cuda")
                ours += [
                    f"--set=train.precision={precision}",
                    f"--set=train.max_steps={args.steps}",
                ]
                theirs = twin_command(config, data)
                theirs += ["--device=cuda", f"--precision={precision}", f"--steps={args.steps}"]
                take_turns(("host memory", ours), ("host memory", theirs), args.rounds)


if __name__ == "__main__":
    main()
