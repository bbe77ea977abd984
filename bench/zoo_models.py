"""Other people's models, from transformers and timm. Run as a script, it exports one to ONNX."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

TIMM = {
    "vit": "vit_tiny_patch16_224",
    "mobilenet": "mobilenetv3_large_100",
    "resnet50": "resnet50",
}


class Logits(nn.Module):
    """A model of transformers, as a function from token ids to logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.model(input_ids=ids).logits
        return logits


class ClassesSecond(nn.Module):
    """Puts the classes where the `cross-entropy` plugin takes them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.model(inputs)
        return logits.movedim(-1, 1)


class Lora(nn.Module):
    """A frozen linear layer with an adapter of rank 8, as peft adds one."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.lora_a = nn.Linear(base.in_features, 8, bias=False)
        self.lora_b = nn.Linear(8, base.out_features, bias=False)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.base(inputs) + self.lora_b(self.lora_a(inputs))
        return outputs


def add_lora(llama: nn.Module) -> nn.Module:
    """Freezes it, and adapts its queries and values."""
    frozen: Any = llama.requires_grad_(False)
    for attention in (layer.self_attn for layer in frozen.model.layers):
        attention.q_proj, attention.v_proj = Lora(attention.q_proj), Lora(attention.v_proj)
    return llama


def build(name: str) -> nn.Module:
    """With random weights. Only the library that it needs is imported, since that takes memory."""
    if name in TIMM:
        import timm

        model: nn.Module = timm.create_model(TIMM[name])
        return model
    import transformers

    library: Any = transformers
    if name == "distilbert":
        return Logits(library.DistilBertForSequenceClassification(library.DistilBertConfig()))
    # The Llama is SmolLM2-135M with fewer layers.
    config = library.LlamaConfig(
        num_hidden_layers=8 if name == "llama" else 30,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=49152,
        tie_word_embeddings=True,
        use_cache=False,
    )
    llama = library.LlamaForCausalLM(config)
    return Logits(add_lora(llama) if name.endswith("lora") else llama)


def export(path: Path) -> None:
    """As the manual says to."""
    name = path.stem
    is_llama = name not in (*TIMM, "distilbert")
    tokens = torch.zeros(2, 256 if is_llama else 128, dtype=torch.int64)
    example = torch.zeros(2, 3, 224, 224) if name in TIMM else tokens
    torch.manual_seed(1)
    model = ClassesSecond(build(name)) if is_llama else build(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if name == "distilbert":
        ids, labels = torch.randint(30522, (1024, 128)), torch.randint(2, (1024,))
        np.savez(path.with_suffix(".npz"), x=ids.numpy(), y=labels.numpy())
    shapes = ({0: "batch"},)
    torch.onnx.export(
        model.train(), (example,), path, optimize=False, dynamic_shapes=shapes, verbose=False
    )


if __name__ == "__main__":
    export(Path(sys.argv[1]))
