"""`trainer.fit`: beside the ONNX route, beside a DataLoader, and beside `torch.compile`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import CORES, HERE, Bench, counted, heading, layout, note, rate, ratios, row, spread
from loading import DECODERS, dataloader_sides, write_photos
from ours import trainer_side
from theirs import serving
from training import ZOO, config_of


def first_step(bench: Bench, *arguments: str, **variables: str) -> float:
    environment = os.environ | {"TRAINER": str(bench.trainer), **variables}
    command = [sys.executable, str(HERE / "fit_script.py"), *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")
    return float(done.stdout.split()[-1])


def command_of(bench: Bench, run: Path) -> list[str]:
    """That which `fit` has run. The script itself only waits meanwhile."""
    (config,) = run.glob("fit/*/trainer.toml")
    return bench.command(config, "--allow-python")


def compare_fit(bench: Bench) -> None:
    heading("Model", "`fit`, samples/s", "ONNX", "Ratio (spread)", "From `fit` to the first step")
    for name, title in ZOO.items():
        note(f"fit: {name}")
        with tempfile.TemporaryDirectory() as folder:
            seconds = first_step(bench, name, f"--out={folder}")
            commands = command_of(bench, Path(folder)), bench.command(config_of(name))
            sides = (trainer_side([*it, *layout(1, CORES)]) for it in commands)
            fitted, exported = bench.take_turns(*sides)
        ratio = spread(ratios(fitted, exported))
        row(title, rate(fitted), rate(exported), ratio, f"{seconds:.1f} s")


def compare_fit_loading(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as folder, serving("load_twin.py", f"{folder}/in") as twin:
        Path(folder, "in").mkdir()
        write_photos(Path(folder, "in"))
        theirs, ours = dataloader_sides(twin), {}
        for decoder in DECODERS:
            first_step(bench, decoder, f"--photos={folder}/in", f"--out={folder}/{decoder}")
            command = [*command_of(bench, Path(folder, decoder)), *layout(1, 1)]
            for workers in CORES, CORES + 1:
                side = trainer_side([*command, f"--set=loader.threads={workers}"])
                ours[f"{decoder}, {counted(workers, 'worker')}"] = side
        our_setup, their_setup = bench.fastest(ours), bench.fastest(theirs)
        our_runs, their_runs = bench.take_turns(ours[our_setup], theirs[their_setup])
    heading("The same `Dataset`", "`fit`, images/s", "DataLoader", "Ratio (spread)")
    row(
        "torchvision's `ImageFolder`",
        f"{rate(our_runs)} ({our_setup})",
        f"{rate(their_runs)} ({their_setup})",
        spread(ratios(our_runs, their_runs)),
    )


def compare_fit_start(bench: Bench) -> None:
    heading("To the first step of a ResNet-50", "`fit`", "`torch.compile`", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        caches = {"XDG_CACHE_HOME": f"{folder}/ours", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/theirs"}
        for state in "empty", "full":
            ours = first_step(bench, "resnet50", f"--out={folder}/{state}", **caches)
            theirs = first_step(bench, "resnet50", **caches)
            row(f"With {state} caches", f"{ours:.1f} s", f"{theirs:.1f} s", f"{ours / theirs:.2f}")
