"""Text in, and folders out, held to transformers and PEFT."""

import csv
import json
import math
import shutil
from pathlib import Path

import peft
import torch
import transformers
from torch.nn import functional
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers import AutoModelForSequenceClassification as AutoClassifier

from configs import ConfigCase, write_rows

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

BERT = "google-bert/bert-base-uncased"
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AWKWARD = [
    "Héllo, wörld! Ünïcödé, and e\u0301 apart",
    "  two  spaces,\ta tab\r\nand a line ",
    "日本語のテキスト、中文\uff0c한국어",
    "👩‍👩‍👧 🇩🇪 ❤️ \U0001d518\U0001d52b\U0001d526",
    "ﬁ ½ \uff21 İstanbul ΟΔΟΣ ß",
    "zero\u200bwidth\u00a0no-break\u00ad\ufffd\u2028end",
    "مرحبا بالعالم, שלום, नमस्ते",
    "don't 12345.678 [SEP] <|endoftext|> </s> <|im_end|>",
]
SENTENCES = [
    " ".join(["the cat sat", "on a mat", "rain fell"][: 1 + n % 3] * (1 + n % 4)) + f" {n}"
    for n in range(14)
]
CHATS = [
    [{"role": "user", "content": f"Say {it}"}, {"role": "assistant", "content": it}] * (1 + n % 2)
    for n, it in enumerate(SENTENCES)
]
ONE_STEP = {"max_steps": 1, "batch": 14, "micro_batch": 2}
SIZES = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "hidden_size": 16,
    "initializer_range": 0.3,
}


def saved(auto, config):
    """A small model, in the folder `base`."""
    model = auto.from_config(config).eval()
    model.save_pretrained("base")
    return model


def llama(**keys):
    sizes = SIZES | {
        "vocab_size": 49152,
        "intermediate_size": 24,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
    }
    return saved(
        AutoModelForCausalLM,
        transformers.LlamaConfig(**{"tie_word_embeddings": True} | sizes | keys),
    )


def text_table(rows, **keys):
    return {"plugin": "jsonl", "path": write_rows("rows.jsonl", rows), **keys}


def chat_loss(model, tokenizer):
    """Over what the assistant's turns add to their prompts."""
    total, count = 0, 0
    for chat in CHATS:

        def ids(turns, **options):
            return tokenizer.apply_chat_template(turns, **options)["input_ids"]

        whole = torch.tensor(ids(chat))
        scores = model(whole[None]).logits[0]
        for turn in range(1, len(chat), 2):
            start, end = (
                len(ids(chat[:turn], add_generation_prompt=True)),
                len(ids(chat[: turn + 1])),
            )
            total += functional.cross_entropy(
                scores[start - 1 : end - 1], whole[start:end], reduction="sum"
            )
            count += end - start
    return total / count


class Text(ConfigCase):
    def assert_stepped_as(self, twin, loss):
        self.assertAlmostEqual(self.losses()[0], loss.item(), delta=1e-4)
        loss.backward()
        ours = self.weights()
        for name, parameter in twin.named_parameters():
            torch.testing.assert_close(
                ours[name], parameter - 0.1 * parameter.grad, atol=2e-5, rtol=1e-4
            )

    def test_ids_are_those_of_transformers(self):
        for name in [BERT, GPT2, "google-t5/t5-small", SMOL]:
            with self.subTest(name):
                # The class that SmolLM2 names leaves out the splitting of digits in its file.
                auto = transformers.PreTrainedTokenizerFast if name == SMOL else AutoTokenizer
                tokenizer = auto.from_pretrained(name)
                sizes = SIZES | {"vocab_size": len(tokenizer), "intermediate_size": 8}
                twin = saved(AutoClassifier, transformers.BertConfig(**sizes))
                rows = [{"text": it, "y": n % 2} for n, it in enumerate(AWKWARD)]
                table = text_table(
                    rows, text="text", label="y", tokenizer=f"hf:{name}", max_length=64
                )
                model = {"plugin": "bert", "weights": "base", "any_tokenizer": True}
                self.train(
                    {
                        "model": model,
                        "data": {"train": table},
                        "train": {"max_steps": 0, "batch": 8},
                    }
                )
                # Any other id would give other logits.
                for text, row in zip(
                    AWKWARD, self.predict("--input=rows.jsonl", "--raw"), strict=True
                ):
                    expected = twin(torch.tensor([tokenizer(text)["input_ids"]])).logits[0]
                    torch.testing.assert_close(
                        torch.tensor(row["output"]), expected, atol=1e-4, rtol=0, msg=text
                    )

    def test_pairs_train_as_in_bert_and_the_export_opens_in_a_pipeline(self):
        twin = saved(AutoClassifier, transformers.BertConfig(**SIZES, intermediate_size=8))
        tokenizer, labels = AutoTokenizer.from_pretrained(BERT), [n % 2 for n in range(14)]
        with Path("rows.csv").open("w") as file:
            csv.writer(file).writerows(
                [
                    ("a", "b", "y"),
                    *zip(
                        SENTENCES,
                        SENTENCES[::-1],
                        [["no", "yes"][it] for it in labels],
                        strict=True,
                    ),
                ]
            )
        table = {
            "plugin": "csv",
            "path": "rows.csv",
            "text": ["a", "b"],
            "label": "y",
            "tokenizer": f"hf:{BERT}",
            "max_length": 30,
        }
        model = {"plugin": "bert", "weights": "base", "dropout": 0.0}
        said = self.train({"model": model, "data": {"train": table}, "train": ONE_STEP})
        batch = tokenizer(
            SENTENCES,
            SENTENCES[::-1],
            padding=True,
            truncation=True,
            max_length=30,
            return_tensors="pt",
        )
        cut = sum(len(it) > 30 for it in tokenizer(SENTENCES, SENTENCES[::-1])["input_ids"])
        self.assert_says(said, f"{cut} of 14")
        self.assert_stepped_as(twin, twin(**batch, labels=torch.tensor(labels)).loss)

        shutil.rmtree("base")
        self.ask("export", "run", "--format=hf", "--out=hf")
        pipeline = transformers.pipeline(
            "text-classification", "hf", truncation=True, max_length=30
        )
        for row, a, b in zip(
            self.predict("--input=rows.csv"), SENTENCES, SENTENCES[::-1], strict=True
        ):
            theirs = pipeline({"text": a, "text_pair": b})
            self.assertEqual(row["class"], theirs["label"])
            self.assertAlmostEqual(row["probability"], theirs["score"], delta=1e-4)
        self.assert_says(
            self.ask("export", "run", "--format=hf", "--out=hf", status=2), "--overwrite"
        )
        self.assert_says(
            self.ask("export", "run", "--format=hf", "--out=run", status=2), "config.toml"
        )
        self.assert_says(
            self.ask("export", "run", "--format=peft", "--out=new", status=2), "model.lora"
        )

    def test_only_the_assistant_counts_whether_padded_or_packed(self):
        twin, tokenizer = llama(), AutoTokenizer.from_pretrained(SMOL)
        unanswered = [{"role": "user", "content": "Hello?"}]
        rows = [{"messages": it} for it in [*CHATS, unanswered]]
        for keys in [{}, {"pack": True, "max_length": 200}]:
            with self.subTest(keys):
                twin.zero_grad()
                table = text_table(rows, messages="messages", tokenizer=f"hf:{SMOL}", **keys)
                data = {"train": table, "eval": {"plugin": "jsonl", "path": "rows.jsonl"}}
                self.train(
                    {
                        "model": {"plugin": "llama", "weights": "base"},
                        "data": data,
                        "train": ONE_STEP | {"batch": 16},
                    }
                )
                self.assert_stepped_as(twin, chat_loss(twin, tokenizer))
                figures = self.summary()["eval"]
                self.assertAlmostEqual(math.log(figures["perplexity"]), figures["loss"], delta=1e-5)

    def test_llama_3_has_transformers_logits(self):
        rope = {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "original_max_position_embeddings": 32,
        }
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        twin = llama(
            rope_parameters=rope,
            head_dim=16,
            tie_word_embeddings=False,
            attention_bias=True,
            mlp_bias=True,
        )
        table = text_table([{"text": SENTENCES[11]}], text="text", tokenizer=f"hf:{SMOL}")
        self.train(
            {
                "model": {"plugin": "llama", "weights": "base"},
                "data": {"train": table},
                "train": ONE_STEP,
            }
        )
        ids = AutoTokenizer.from_pretrained(SMOL)(SENTENCES[11], return_tensors="pt")["input_ids"]
        self.assert_stepped_as(twin, twin(ids, labels=ids).loss)

    def test_packing_changes_no_loss_of_gpt(self):
        model, losses = {"plugin": "gpt", "layers": 1, "heads": 2, "width": 16}, []
        for pack in [False, True]:
            rows = [{"text": it} for it in SENTENCES]
            table = text_table(
                rows, text="text", tokenizer=f"hf:{GPT2}", max_length=64, pack=pack, add_eos=True
            )
            self.train(
                {"model": model, "data": {"train": table}, "train": ONE_STEP | {"max_steps": 5}}
            )
            losses.append(self.losses())
        torch.testing.assert_close(*losses, atol=2e-5, rtol=0)

    def test_lora_opens_merged_and_as_an_adapter(self):
        base = llama()
        table = text_table(
            [{"messages": it} for it in CHATS], messages="messages", tokenizer=f"hf:{SMOL}"
        )
        model = {
            "plugin": "llama",
            "weights": "base",
            "lora": {"rank": 2, "alpha": 6, "targets": ["q_proj", "mlp.*"]},
        }
        config = {
            "model": model,
            "data": {"train": table, "eval": {"plugin": "jsonl", "path": "rows.jsonl"}},
            "train": ONE_STEP | {"max_steps": 8},
        }
        self.train(config)
        self.train(config, "--ranks=2", out="two")
        self.assert_same_bits("run", "two")
        for kind in ["hf", "peft"]:
            self.ask("export", "run", "--format", kind, "--out", kind)
        tokenizer, ours = AutoTokenizer.from_pretrained("peft"), self.summary()["eval"]["loss"]
        self.assertGreater(chat_loss(base, tokenizer), ours + 0.05)
        for opened in [
            AutoModelForCausalLM.from_pretrained("hf"),
            peft.PeftModel.from_pretrained(base, "peft"),
            peft.AutoPeftModelForCausalLM.from_pretrained("peft"),
        ]:
            self.assertAlmostEqual(chat_loss(opened, tokenizer).item(), ours, delta=1e-4)
        self.assert_says(
            self.ask("export", "run", "--format=peft", "--out=hf", "--overwrite", status=2),
            "config.json",
        )

    def test_a_new_head_goes_with_the_adapter(self):
        sizes = {"n_layers": 1, "n_heads": 2, "dim": 16, "hidden_dim": 8, "initializer_range": 0.3}
        saved(transformers.AutoModelForMaskedLM, transformers.DistilBertConfig(**sizes))
        rows = [{"text": it, "y": "abc"[n % 3]} for n, it in enumerate(SENTENCES)]
        table = text_table(rows, text="text", label="y", tokenizer=f"hf:{BERT}")
        self.train(
            {
                "model": {"plugin": "bert", "weights": "base", "lora": {}},
                "data": {"train": table},
                "train": ONE_STEP | {"max_steps": 3},
            }
        )
        self.ask("export", "run", "--format=peft", "--out=peft")
        opened = peft.PeftModel.from_pretrained(
            AutoClassifier.from_pretrained("base", num_labels=3), "peft"
        )
        batch = AutoTokenizer.from_pretrained("peft")(
            SENTENCES, padding=True, return_tensors="pt", return_token_type_ids=False
        )
        Path("raw.txt").write_text("\n".join(SENTENCES))
        ours = torch.tensor([it["output"] for it in self.predict("--input=raw.txt", "--raw")])
        torch.testing.assert_close(ours, opened(**batch).logits, atol=1e-4, rtol=0)

    def test_gpt_opens_with_its_tokenizer(self):
        model = {
            "plugin": "gpt",
            "layers": 1,
            "heads": 2,
            "width": 16,
            "context": 48,
            "lora": {},
            "trainable": ["*.wte.*"],
        }
        Path("text.txt").write_text(" ".join(SENTENCES))
        tokenized = text_table(
            [{"text": it} for it in SENTENCES], text="text", tokenizer=f"hf:{GPT2}", max_length=48
        )
        for table in [tokenized, {"plugin": "text", "path": "text.txt", "context": 16}]:
            with self.subTest(table["plugin"]):
                self.train(
                    {"model": model, "data": {"train": table}, "train": ONE_STEP | {"max_steps": 3}}
                )
                self.ask("export", "run", "--format=hf", "--out=hf", "--overwrite")
                text = "the cat sat on it"
                Path("raw.txt").write_text(text)
                ours = torch.tensor(self.predict("--input=raw.txt", "--raw")[0]["output"]).T
                ids = AutoTokenizer.from_pretrained("hf")(text, return_tensors="pt")["input_ids"][
                    :, :16
                ]
                theirs = AutoModelForCausalLM.from_pretrained("hf")(ids).logits[0]
                torch.testing.assert_close(ours[: len(theirs)], theirs, atol=1e-4, rtol=0)

    def test_a_model_that_came_through_fit_opens_again(self):
        base, tokenizer = llama(), AutoTokenizer.from_pretrained(SMOL)
        model = AutoModelForCausalLM.from_pretrained("base")
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        data = [dict(tokenizer(it)) for it in SENTENCES]
        self.fit(model, data, ONE_STEP, {"model": {"lora": {"alpha": 64}}}, collate_fn=collator)
        for kind in ["hf", "peft"]:
            self.ask("export", "run", "--format", kind, "--out", kind)
        ids = AutoTokenizer.from_pretrained("hf")(SENTENCES[5], return_tensors="pt")["input_ids"]
        ours = model.eval()(ids).logits
        self.assertGreater((ours - base(ids).logits).abs().max(), 0.01)
        for opened in [
            AutoModelForCausalLM.from_pretrained("hf"),
            peft.PeftModel.from_pretrained(base, "peft"),
        ]:
            torch.testing.assert_close(opened(ids).logits, ours, atol=1e-4, rtol=0)

    def test_embeddings_take_their_negatives_from_the_whole_batch(self):
        twin = saved(AutoModel, transformers.BertConfig(**SIZES, intermediate_size=8))
        twin.pooler, tokenizer, matches = None, AutoTokenizer.from_pretrained(BERT), SENTENCES[::-1]
        rows = [{"q": q, "a": a} for q, a in zip(SENTENCES, matches, strict=True)]
        config = {
            "model": {"plugin": "bert", "weights": "base", "dropout": 0.0},
            "data": {
                "train": text_table(rows, text="q", positive="a", tokenizer=f"hf:{BERT}"),
                "eval": {"plugin": "jsonl", "path": "rows.jsonl"},
            },
            "loss": {"plugin": "info-nce"},
            "metrics": [{"plugin": "retrieval", "k": [1, 5]}],
            "train": ONE_STEP,
        }

        def scores(model):
            def embed(texts):
                batch = tokenizer(texts, padding=True, return_tensors="pt")
                return functional.normalize(
                    (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
                )

            return embed(SENTENCES) @ embed(matches).T / 0.05

        self.train(config)
        self.assert_stepped_as(twin, functional.cross_entropy(scores(twin), torch.arange(14)))
        twin.load_state_dict(self.weights())
        found = scores(twin).topk(5).indices == torch.arange(14)[:, None]
        self.assertAlmostEqual(self.summary()["eval"]["recall_at_5"], found.sum().item() / 14)
        for ranks in "13":
            self.train(config, "--ranks", ranks, "--set=train.max_steps=12", out=ranks)
        self.assert_same_bits("1", "3")

    def test_bad_input_is_named_before_training(self):
        llama()
        Path("broken.jinja").write_text("{% for turn in messages %}")
        Path("endless.jinja").write_text(
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
        )
        Path("tokenizer.json").write_text(json.dumps({"model": 3}))
        Path("latin.json").write_bytes('{"model": "é"}'.encode("latin-1"))
        table = text_table(
            [{"messages": it, "text": "a b", "blank": ""} for it in CHATS], tokenizer=f"hf:{SMOL}"
        )
        chat = {"messages": "messages"}
        for keys, *parts in [
            ({"text": "blank"}, "empty in every row"),
            ({"text": "txet"}, "txet", "`text`"),
            ({"text": "text", "tokenizer": f"hf:{GPT2}"}, "50257", "49152"),
            ({"text": "text", "tokenizer": "tokenizer.json"}, "data.train.tokenizer"),
            ({"text": "text", "tokenizer": "latin.json"}, "latin.json:1", "save it as UTF-8"),
            (chat | {"chat_template": "broken.jinja"}, "data.train.chat_template", "syntax"),
            (chat | {"chat_template": "endless.jinja"}, "rows.jsonl:1", "chat template fails"),
            (chat | {"max_length": 4}, "max_length"),
        ]:
            with self.subTest(keys):
                config = {
                    "model": {"plugin": "llama", "weights": "base"},
                    "data": {"train": table | keys},
                    "train": ONE_STEP,
                }
                self.assert_says(self.train(config, status=2), *parts)

    def test_the_plugins_conform(self):
        rows = [{"text": it, "y": n % 2} for n, it in enumerate(SENTENCES)]
        table = text_table(rows, text="text", tokenizer=f"hf:{SMOL}", max_length=48)
        config = transformers.BertConfig(**SIZES, vocab_size=49152, intermediate_size=8)
        for plugin, make, keys in [
            ("llama", llama, {}),
            ("bert", lambda: saved(AutoClassifier, config), {"label": "y"}),
        ]:
            make()
            data = {"train": table | keys | {"plugin": "tokenized", "format": "jsonl"}}
            self.train(
                {"model": {"plugin": plugin, "weights": "base"}, "data": data, "train": ONE_STEP}
            )
            self.ask("plugin", "check", plugin, "--config=trainer.toml")
        self.ask("plugin", "check", "tokenized", "--config=trainer.toml")
