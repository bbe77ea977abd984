"""Which families of models `trainer.fit` can capture: one small member of each is checked."""

import argparse
import inspect
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch.nn import functional

import trainer
from compare import CORES, heading, note, row
from stretch import serve
from theirs import Twin, serving
from trainer._calling import Convention
from trainer._capture import whole
from trainer._capture.state import ModelState
from trainer._capture.trace import Batch, Task

CLASSES, TOKENS = 10, 99
# Smaller images where a model takes them, since the graph's operations are the same.
SIDES = [64, 96, 112, 128]
TEXT = {"vocab_size": TOKENS, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
SEQ2SEQ = {"vocab_size": TOKENS, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 1}
BART = SEQ2SEQ | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in [("layers", 2), ("attention_heads", 4), ("ffn_dim", 48)]
}
T5 = SEQ2SEQ | {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "image_size": 64,
    "num_labels": CLASSES,
}
GPT = {"vocab_size": TOKENS, "n_embd": 32, "n_layer": 2, "n_head": 4, "pad_token_id": 0}

# By model type: the task's head, and a small config.
TRANSFORMERS: dict[str, tuple[str, dict[str, Any]]] = {
    **dict.fromkeys(
        [
            "bert",
            "roberta",
            "xlm-roberta",
            "albert",
            "electra",
            "mpnet",
            "deberta",
            "deberta-v2",
            "modernbert",
            "camembert",
        ],
        ("SequenceClassification", TEXT),
    ),
    "distilbert": (
        "SequenceClassification",
        {"vocab_size": TOKENS, "dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4},
    ),
    **dict.fromkeys(
        [
            "llama",
            "qwen2",
            "qwen3",
            "mistral",
            "gemma",
            "gemma2",
            "gemma3_text",
            "phi",
            "phi3",
            "gpt_neox",
            "olmo2",
            "stablelm",
            "starcoder2",
            "granite",
            "cohere",
            "smollm3",
            "mixtral",
        ],
        ("CausalLM", TEXT),
    ),
    "opt": ("CausalLM", TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "falcon": ("CausalLM", {key: it for key, it in TEXT.items() if key != "head_dim"}),
    "bloom": ("CausalLM", {"vocab_size": TOKENS, "hidden_size": 32, "n_layer": 2, "n_head": 4}),
    **dict.fromkeys(["gpt2", "gpt_bigcode"], ("CausalLM", GPT)),
    "gptj": ("CausalLM", GPT | {"rotary_dim": 4}),
    **dict.fromkeys(["t5", "mt5"], ("Seq2SeqLM", T5)),
    **dict.fromkeys(["bart", "mbart", "marian", "pegasus", "m2m_100"], ("Seq2SeqLM", BART)),
    "whisper": (
        "SpeechSeq2Seq",
        BART
        | {"num_mel_bins": 8, "max_source_positions": 15, "bos_token_id": 1, "eos_token_id": 2},
    ),
    **dict.fromkeys(["vit", "beit", "dinov2", "ijepa"], ("ImageClassification", VISION)),
    "swin": (
        "ImageClassification",
        {
            "image_size": 64,
            "embed_dim": 16,
            "depths": [2, 2],
            "num_heads": [2, 4],
            "window_size": 4,
            "num_labels": CLASSES,
        },
    ),
    **dict.fromkeys(
        ["resnet", "convnext"],
        (
            "ImageClassification",
            {"hidden_sizes": [8, 16, 24, 32], "depths": [1] * 4, "num_labels": CLASSES},
        ),
    ),
    "segformer": ("SemanticSegmentation", {"depths": [1] * 4, "num_labels": CLASSES}),
}


def of_transformers(kind: str) -> tuple[torch.nn.Module, Callable[[int], dict[str, torch.Tensor]]]:
    """The model, and a way to get a batch of some size. Sequences vary in length."""
    head, settings = TRANSFORMERS[kind]
    model = getattr(transformers, f"AutoModelFor{head}").from_config(
        transformers.AutoConfig.for_model(kind, **settings)
    )

    def batch(size: int) -> dict[str, torch.Tensor]:
        def text(length: int) -> tuple[torch.Tensor, torch.Tensor]:
            is_real = torch.arange(length) < length - torch.arange(size)[:, None] % 3
            return torch.randint(3, TOKENS, (size, length)) * is_real, is_real

        (ids, mask), (answers, is_scored) = text(4 + 2 * size), text(3 + size)
        words = {"input_ids": ids, "attention_mask": mask.long()}
        answers, images = answers.masked_fill(~is_scored, -100), torch.randn(size, 3, 64, 64)
        return {
            "SequenceClassification": words | {"labels": torch.arange(size) % 2},
            "CausalLM": words | {"labels": ids.masked_fill(~mask, -100)},
            "Seq2SeqLM": words | {"labels": answers},
            "SpeechSeq2Seq": {"input_features": torch.randn(size, 8, 30), "labels": answers},
            "ImageClassification": {"pixel_values": images, "labels": torch.arange(size)},
            "SemanticSegmentation": {
                "pixel_values": images,
                "labels": torch.randint(CLASSES, (size, 64, 64)),
            },
        }[head]

    return model, batch


def _families(library: str) -> dict[str, list[str]]:
    """A family is one of the library's source files."""
    if library == "transformers":
        return {kind: [kind] for kind in TRANSFORMERS}
    if library == "timm":
        return {name: timm.list_models(module=name) for name in timm.list_modules()}
    families: dict[str, list[str]] = {}
    for name in torchvision.models.list_models(torchvision.models):
        builder = inspect.unwrap(torchvision.models.get_model_builder(name))
        families.setdefault(builder.__module__.rpartition(".")[2], []).append(name)
    return families


def _build(library: str, name: str) -> torch.nn.Module:
    if library == "timm":
        return timm.create_model(name, num_classes=CLASSES)
    model: torch.nn.Module = torchvision.models.get_model(name, num_classes=CLASSES)
    return model


def _smallest(library: str, names: list[str]) -> str:
    """Of the first few by a name that says small, since building each takes a while."""
    words = [
        "test",
        "zepto",
        "atto",
        "femto",
        "pico",
        "nano",
        "xxs",
        "tiny",
        "_xs",
        "050",
        "0_5",
        "b0",
        "18",
        "small",
        "_s",
        "_t",
    ]
    ranked = sorted(
        names,
        key=lambda name: next((nth for nth, it in enumerate(words) if it in name), len(words)),
    )

    def parameters(name: str) -> int:
        with torch.device("meta"):
            try:
                return sum(it.numel() for it in _build(library, name).parameters())
            except (RuntimeError, NotImplementedError):
                return sys.maxsize

    return min(ranked[:4], key=parameters)


def classifier(library: str, name: str) -> tuple[torch.nn.Module, Callable[[int], Any]]:
    model = _build(library, name)
    own = getattr(model, "pretrained_cfg", {}).get(
        "input_size", (3, 299 if "inception" in name else 224)
    )[1]
    for side in [*SIDES, own]:
        try:
            with torch.no_grad():
                model.train()(torch.zeros(2, 3, side, side))
            break
        except Exception:
            continue
    return model, lambda size: (torch.randn(size, 3, side, side), torch.arange(size))


def with_auxiliary_heads(
    output: torch.Tensor | tuple[torch.Tensor, ...], target: torch.Tensor
) -> torch.Tensor:
    heads = output if isinstance(output, tuple) else [output]
    return torch.stack([functional.cross_entropy(it, target) for it in heads]).sum()


def check(library: str, name: str) -> whole.Captured:
    """As `fit` does before its first step."""
    torch.manual_seed(0)
    has_own_loss = library == "transformers"
    model, batch = of_transformers(name) if has_own_loss else classifier(library, name)
    convention = Convention.find(model, batch(2), has_own_loss)
    small, large = (convention.name(batch(size)) for size in (3, 5))
    varying = {key: {1} for key, it in small.items() if it.shape[1:] != large[key].shape[1:]}
    task = Task(
        ModelState(model), convention, None if has_own_loss else with_auxiliary_heads, varying
    )
    others: list[Batch] = [convention.name(batch(size)) for size in (2, 9) if varying]
    with tempfile.TemporaryDirectory() as folder:
        return whole.capture(task, whole.Examples(small, large, others, [1, 2, 32]), Path(folder))


def _serve(library: str) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    torch.set_num_threads(1)
    families = _families(library)

    def judge(family: str) -> tuple[str, str, str]:
        names = families[family]
        name = names[0] if len(names) == 1 else _smallest(library, names)
        try:
            reason = check(library, name).reason
        except trainer.CaptureError as error:
            return name, "refused", str(error)
        except Exception as error:
            return name, "fails", repr(error)
        return name, "passes", f"as one micro-batch: {reason}" if reason else ""

    serve(judge)


def sweep(library: str, wanted: list[str]) -> list[list[Any]]:
    families = [it for it, names in _families(library).items() if names and it in (wanted or [it])]
    pending, results = iter(families), list[list[Any]]()

    def ask(twin: Twin, family: str) -> bool:
        """False if the process has died of it."""
        began = time.monotonic()
        try:
            name, verdict, why = twin.answer("judge", family=family)
        except SystemExit:
            name, verdict, why = "", "fails", "its process has died"
        results.append([family, name, verdict])
        note(f"{library} {family} ({name}) {verdict} in {time.monotonic() - began:.0f} s {why}")
        return bool(name)

    def work(_: int) -> None:
        for first in pending:
            with serving("families.py", "--serve", library) as twin:
                all(ask(twin, family) for family in chain([first], pending))

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(work, range(CORES)))
    return sorted(results)


def main() -> None:
    libraries = ["timm", "torchvision", "transformers"]
    parser = argparse.ArgumentParser(prog="./x bench families", description=__doc__)
    parser.add_argument("names", nargs="*", help="libraries or families [default: all]")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return _serve(args.serve)
    wanted = [it for it in args.names if it not in libraries]
    results = {
        it: sweep(it, wanted) for it in [it for it in libraries if it in args.names] or libraries
    }
    heading("Library", "Families", "Pass", "Refused", "Other errors")
    for library, own in results.items():
        counts = Counter(it[2] for it in own)
        refused, failed = (
            ", ".join(it[0] for it in own if it[2] == verdict) for verdict in ("refused", "fails")
        )
        row(library, str(len(own)), str(counts["passes"]), refused, failed)
    return None


if __name__ == "__main__":
    main()
