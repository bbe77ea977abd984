"""transformers' `Trainer`, with PEFT for chats, on an example's config. Prints its metric."""

import csv
import json
import math
import sys
import tempfile
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

PATH = Path(sys.argv[1])
CONFIG = tomllib.loads(PATH.read_text())
NAME = CONFIG["model"]["weights"].removeprefix("hf:")
TOKENIZER: Any = transformers.AutoTokenizer.from_pretrained(NAME)
Sample = dict[str, Any]


def lines(part: str) -> list[str]:
    path: Path = PATH.parent / CONFIG["data"][part]["path"]
    return path.read_text().splitlines()


def trained(
    model: torch.nn.Module, train: list[Sample], collator: Callable[[list[Sample]], Sample]
) -> torch.nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            learning_rate=CONFIG["optimizer"]["lr"],
            num_train_epochs=CONFIG["train"]["epochs"],
            per_device_train_batch_size=CONFIG["train"]["batch"],
            train_sampling_strategy="group_by_length",
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        transformers.Trainer(model, arguments, collator, train).train()
    return model.eval()


def batches(samples: list[Sample]) -> list[list[Sample]]:
    size = CONFIG["train"]["batch"]
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def accuracy() -> float:
    table = CONFIG["data"]["train"]
    rows = [list(csv.DictReader(lines(part))) for part in ("train", "eval")]
    classes = sorted({row[table["label"]] for row in rows[0]})

    def sample(row: dict[str, str]) -> Sample:
        tokens = TOKENIZER(row[table["text"]], truncation=True, max_length=table["max_length"])
        return {**tokens, "labels": classes.index(row[table["label"]])}

    train, held_out = ([*map(sample, it)] for it in rows)
    auto = transformers.AutoModelForSequenceClassification
    collator = transformers.DataCollatorWithPadding(TOKENIZER)
    model = trained(auto.from_pretrained(NAME, num_labels=len(classes)), train, collator)
    with torch.no_grad():
        right = [
            model(**it).logits.argmax(1) == it["labels"] for it in map(collator, batches(held_out))
        ]
    return float(torch.cat(right).float().mean())


def perplexity() -> float:
    def sample(line: str) -> Sample:
        chat = json.loads(line)["messages"]
        prompt = TOKENIZER.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
        ids = TOKENIZER.apply_chat_template(chat)["input_ids"]
        return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}

    train, held_out = ([*map(sample, lines(part))] for part in ("train", "eval"))
    lora, collator = CONFIG["model"]["lora"], transformers.DataCollatorForSeq2Seq(TOKENIZER)
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM", r=lora["rank"], lora_alpha=lora["alpha"], target_modules="all-linear"
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    model = trained(peft.get_peft_model(base, settings), train, collator)
    total = count = 0
    with torch.no_grad():
        for batch in map(collator, batches(held_out)):
            tokens = (batch["labels"] >= 0).sum().item()
            total, count = total + model(**batch).loss.item() * tokens, count + tokens
    return math.exp(total / count)


if __name__ == "__main__":
    transformers.set_seed(CONFIG["seed"])
    print(perplexity() if "lora" in CONFIG["model"] else accuracy())
