"""Exports a small model with its data, and prints its losses in float32 and under autocast."""

import copy
import json
import sys
from contextlib import redirect_stdout

import numpy as np
import torch
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM

from twins import Cnn
from zoo_models import ClassesSecond, Logits

STEPS, BATCH, VOCABULARY = 200, 8, 521


def llama():
    config = LlamaConfig(
        num_hidden_layers=2,
        hidden_size=64,
        intermediate_size=96,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=VOCABULARY,
        tie_word_embeddings=True,
        use_cache=False,
    )
    # Mostly, each token decides the next.
    strides = 1 + 2 * (torch.rand(STEPS * BATCH, 20) < 0.2)
    ids = (torch.randint(VOCABULARY, (STEPS * BATCH, 1)) + strides.cumsum(1)) % VOCABULARY
    return ClassesSecond(Logits(LlamaForCausalLM(config))), ids[:, :-1], ids[:, 1:]


def cnn():
    labels = torch.randint(10, (STEPS * BATCH,))
    images = 0.6 * torch.randn(10, 3, 12, 12)[labels] + torch.randn(len(labels), 3, 12, 12)
    model = Cnn((3, 12, 12), 10, channels=[8, 16], kernel=3, hidden=[32], batch_norm=True)
    return model, images, labels


def losses(model, inputs, targets, is_bf16):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01)
    for batch, wanted in zip(inputs.split(BATCH), targets.split(BATCH), strict=True):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_bf16):
            loss = functional.cross_entropy(model(batch), wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, inputs, targets = {"llama": llama, "cnn": cnn}[sys.argv[1]]()
    np.savez("data.npz", x=inputs.numpy(), y=targets.numpy())
    with redirect_stdout(sys.stderr):
        example, shapes = (inputs[:2].clone(),), ({0: "batch"},)
        torch.onnx.export(model.train(), example, "net.onnx", optimize=False, dynamic_shapes=shapes)
    runs = [list(losses(copy.deepcopy(model), inputs, targets, it)) for it in (False, True)]
    print(json.dumps(runs))
