"""Models of real size: the whole job's memory, and how soon a step follows a killed rank."""

import json
import tempfile
import time
from itertools import pairwise, product
from pathlib import Path
from statistics import median

from compare import CORES, HERE, Bench, heading, layout, mebibytes, note, row
from measure import PeakMemory
from ours import running
from theirs import serving
from training import config_of

FINE_TUNINGS = {"smollm2": "SmolLM2-135M, all of it", "smollm2-lora": "SmolLM2-135M, LoRA"}
WIDTH, LAYERS, SHARDS = 4096, 66, 3
KILLED_AFTER = 4


def peak_of(command: list[str]) -> int:
    """From its launch until its final weights are written."""
    with running(command) as run, PeakMemory(run.process.pid) as peak:
        run.wait()
    return peak.bytes


def compare_fine_tuning(bench: Bench) -> None:
    heading("Peak memory", "trainer, saving included", "transformers, not saving", "Ratio")
    for name, title in FINE_TUNINGS.items():
        config = config_of(name)
        note(name)
        short = ["--set=train.max_steps=4", "--set=checkpoint.every_steps=2"]
        ours = peak_of(bench.command(config, *short, *layout(1, CORES)))
        with serving("train_twin.py", str(config)) as twin:
            theirs = twin.side(threads=CORES)(bench.seconds).peak_bytes
        row(title, mebibytes(ours), mebibytes(theirs), f"{ours / theirs:.2f}")


def show_kill(bench: Bench, micro_batch: int, is_sharded: bool) -> None:
    note(f"100 million parameters, in micro-batches of {micro_batch}")
    flags = [f"--set=train.micro_batch={micro_batch}", *layout(2, 1)]
    flags.append(f"--set=train.shard={json.dumps(is_sharded)}")
    command = bench.command(HERE / "gpt-100m.toml", *flags)
    with running(command) as run, PeakMemory(run.process.pid) as peak:
        calm = run.steps_until(lambda steps: len(steps) >= KILLED_AFTER)
        killed = time.time()
        run.kill_rank(1)
        run.wait()
        run.events.read()
        weights = 4 * run.parameters()
    (fault,) = run.events.find("fault")
    after = [it for it in run.events.find("step") if it.time > fault.time]
    step = median(second.time - first.time for first, second in pairwise(calm))
    longest = max(second.time - first.time for first, second in pairwise(after))
    row(
        f"{8 // micro_batch} micro-batches{', sharded' * is_sharded}",
        f"{mebibytes(peak.bytes)} ({peak.bytes / weights:.1f})",
        *(f"{seconds:.2f} s" for seconds in (step, after[0].time - killed, longest)),
    )


def write_frozen_weights(folder: Path) -> int:
    """An MLP's layers, sharded and in bfloat16 as large models come. Gives their bytes."""
    import torch
    from safetensors.torch import save_file

    places: dict[str, str] = {}
    for shard in range(SHARDS):
        tensors = {}
        for layer in range(shard, LAYERS, SHARDS):
            weight = torch.randn(WIDTH, WIDTH) * (2 / WIDTH) ** 0.5
            tensors[f"layers.{layer}.weight"] = weight.bfloat16()
            tensors[f"layers.{layer}.bias"] = torch.zeros(WIDTH, dtype=torch.bfloat16)
        save_file(tensors, folder / f"{shard}.safetensors")
        places |= dict.fromkeys(tensors, f"{shard}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return sum(file.stat().st_size for file in folder.iterdir())


def show_frozen(bench: Bench) -> None:
    note("1.1 billion frozen parameters")
    with tempfile.TemporaryDirectory() as folder:
        size, head = write_frozen_weights(Path(folder)), [f"layers.{LAYERS}.*"]
        settings = [
            f"model={{plugin='mlp',hidden={[WIDTH] * LAYERS},trainable={head}}}",
            f"model.weights={{path={json.dumps(folder)},ignore={head}}}",
            f"data.train={{plugin='synthetic',shape=[{WIDTH}],classes=10}}",
            "train={max_steps=4,batch=64}",
        ]
        flags = [*(f"--set={it}" for it in settings), *layout(2, 1)]
        peak = peak_of(bench.command(HERE / "gpt-100m.toml", *flags))
    heading("Two ranks", "Its files", "Peak memory", "Ratio")
    title = "An MLP of 1.1 billion frozen parameters in bfloat16, and a head"
    row(title, mebibytes(size), mebibytes(peak), f"{peak / size:.2f}")


def show_large(bench: Bench) -> None:
    compare_fine_tuning(bench)
    heading(
        "[100 million parameters](../bench/gpt-100m.toml), two ranks, one kill",
        "Peak memory (over the weights)",
        "A calm step",
        "From the kill to the next step",
        "The longest step after that",
    )
    for is_sharded, micro_batch in product((False, True), (4, 1)):
        show_kill(bench, micro_batch, is_sharded)
    show_frozen(bench)
