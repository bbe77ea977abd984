"""What the planner makes of a 7-billion-parameter Llama on cards of 80 GB. It needs no GPU.

Planning reads no weight, so the model is exported from the meta device, beside files of holes.
"""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from compare import HERE, Bench, heading, note, row

TOKENS = 4096
# Whether it is LoRA, and the ranks, each of which takes one sequence a step.
JOBS = [(True, 1), (False, 8), (False, 64), (False, 512)]


def write_holes(path: Path, start: bytes, size: int) -> None:
    with path.open("wb") as file:
        file.write(start)
        file.truncate(len(start) + size)


def export(path: Path, is_lora: bool) -> None:
    """Also writes the weights as they are published, in bfloat16."""
    import torch
    import transformers
    from onnxscript import ir

    from zoo_models import ClassesSecond, Logits, add_lora

    library: Any = transformers
    with torch.device("meta"):
        # The default sizes are those of Llama 2 7B.
        llama = library.LlamaForCausalLM(library.LlamaConfig(use_cache=False))
        model = ClassesSecond(Logits(add_lora(llama) if is_lora else llama)).train()
        example = (torch.zeros(2, TOKENS, dtype=torch.int64),)
    shapes = ({0: "batch"},)
    program = torch.onnx.export(
        model, example, optimize=False, dynamic_shapes=shapes, verbose=False
    )
    assert program is not None
    header, end = {}, 0
    for name, value in program.model.graph.initializers.items():
        assert value.const_value is not None and value.shape is not None
        size, sizes = value.const_value.nbytes, value.shape.numpy()
        value.const_value = ir.ExternalTensor(
            f"{path.name}.data", end, size, ir.DataType.FLOAT, shape=value.shape, name=name
        )
        spans = [end // 2, (end + size) // 2]
        header[name] = {"dtype": "BF16", "shape": sizes, "data_offsets": spans}
        end += size
    ir.save(program.model, path)
    write_holes(path.with_name(f"{path.name}.data"), b"", end)
    text = json.dumps(header).encode()
    start = len(text).to_bytes(8, "little") + text
    write_holes(path.with_suffix(".safetensors"), start, end // 2)


def plan(bench: Bench, path: Path, is_lora: bool, ranks: int) -> dict[str, Any]:
    settings = [
        f"model.path={json.dumps(str(path))}",
        f"model.weights={json.dumps(str(path.with_suffix('.safetensors')))}",
        f"data.train={{plugin='synthetic',tokens=true,shape=[{TOKENS}],classes=32000}}",
        f"train={{max_steps=1,batch={ranks},micro_batch=1,precision='bf16'}}",
    ]
    config = HERE / ("zoo/smollm2-lora.toml" if is_lora else "zoo/smollm2.toml")
    command = [str(bench.trainer), "gpu-plan", "--json", f"--config={config}", f"--ranks={ranks}"]
    command += [f"--set={it}" for it in settings]
    answer = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return dict(json.loads(answer)["rank"])


def show_7b(bench: Bench) -> None:
    heading("Llama 7B", "Cards", "It chooses", "Memory a rank, GB", "Sent by a rank a step, GB")
    with tempfile.TemporaryDirectory() as folder:
        for is_lora, ranks in JOBS:
            title = "LoRA" if is_lora else "All of it"
            note(f"{title} on {ranks}")
            if not (path := Path(folder, title, "model.onnx")).exists():
                path.parent.mkdir()
                export(path, is_lora)
            rank = plan(bench, path, is_lora, ranks)
            savings = {"sharding": rank["is_sharded"], "recomputing": rank["recomputes"]}
            chosen = " and ".join(name for name, is_on in savings.items() if is_on) or "neither"
            sizes = (f"{rank[key] / 1e9:.1f}" for key in ("memory_bytes", "bytes_sent"))
            row(title, str(ranks), chosen, *sizes)
