"""Holdouts, `--from`, early stopping, `compare`, and training as timm does."""

import json
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import save_file
from timm.optim import param_groups_layer_decay
from torch import nn
from torch.utils.data import TensorDataset

from configs import ConfigCase
from support import events

CONFIG = {
    "model": {"plugin": "mlp", "hidden": [64], "dropout": 0.1},
    "data": {
        "train": {"plugin": "synthetic", "shape": [20], "length": 700, "classes": 4},
        "eval": {"holdout": 0.2},
    },
    "optimizer": {"kind": "adamw", "lr": 0.01},
    "scheduler": {"plugin": "cosine"},
    "train": {"epochs": 8, "batch": 28, "micro_batch": 4},
    "checkpoint": {"every_steps": 30, "keep": 20, "best": ["loss"]},
}


class Experiments(ConfigCase):
    def go_on(self, *words, status=0):
        return self.ask(
            "--device=cpu", "--from=run", "--out=next", "--overwrite", *words, status=status
        )

    def test_going_on_with_no_change_ends_on_the_same_bits(self):
        self.train(CONFIG)
        self.go_on("--checkpoint=30", "--ranks=2")
        self.assertEqual(events("next", "step")[0]["step"], 31)
        self.assert_same_bits("run", "next")

    def test_a_change_is_recorded_and_compared_or_refused_by_name(self):
        self.train(CONFIG)
        for key, value in [
            ("model.hidden", "[3]"),
            ("optimizer.kind", "sgd"),
            ("data.eval.holdout", 0.3),
            ("data.train.length", 800),
            ("train.batch", 56),
        ]:
            with self.subTest(key):
                self.assert_says(
                    self.go_on("--checkpoint=30", f"--set={key}={value}", status=2), key
                )
        self.assert_says(self.go_on("--set=optimizer.lr=0.001", status=2), "no step is left")
        self.assert_says(self.go_on("--checkpoint=60", "--set=seed=5", status=2), "seed")

        self.go_on("--checkpoint=30", "--set=optimizer.lr=0.001")
        self.assertAlmostEqual(
            events("next", "step")[0]["lr"], events("run", "step")[30]["lr"] / 10
        )
        parent = json.loads(Path("next/description.json").read_text())["parent"]
        self.assertEqual(
            (parent["step"], parent["changes"]), (30, ["optimizer.lr was 0.01, and is now 0.001"])
        )

        Path("next").rename("<b>")
        compared = json.loads(
            self.ask("compare", "run", "<b>", "--json", "--out=page.html").stdout
        )["runs"]
        for run, lr in zip(compared, [0.01, 0.001], strict=True):
            self.assertEqual(
                {key: it for key, it in run["config"].items() if not key.startswith("from.")},
                {"optimizer.lr": lr},
            )
            for name, choose in [("loss", min), ("accuracy", max)]:
                readings = [
                    {"value": it[name], "step": it["step"]} for it in events(run["run"], "eval")
                ]
                self.assertEqual(
                    run["metrics"][name],
                    {"best": choose(readings, key=lambda it: it["value"]), "last": readings[-1]},
                )
        page = Path("page.html").read_text()
        self.assertIn("&lt;b&gt;", page)
        self.assertNotIn("<bdi><b>", page)
        self.assert_says(self.ask("compare", "run", "<b>"), "optimizer.lr", "best accuracy")
        self.assert_says(self.ask("compare", "run", ".", status=2), "not a run folder")

    def test_early_stopping_works_with_any_scheduler(self):
        for scheduler in ["cosine", "plateau"]:
            train = CONFIG["train"] | {"epochs": 200, "early_stopping": {"patience": 3}}
            self.train(CONFIG | {"scheduler": {"plugin": scheduler}, "train": train})
            losses = [it["loss"] for it in events("run", "eval")]
            self.assertEqual(len(losses), losses.index(min(losses)) + 4)
            self.assertEqual(self.summary()["status"], "finished")
            best = json.loads(
                self.ask("eval", "run", "--checkpoint=best", "--json", "--device=cpu").stdout
            )
            self.assertEqual(best["loss"], min(losses))

    def test_no_held_out_byte_of_a_text_is_trained_on(self):

        Path("text.txt").write_bytes(bytes(range(33, 127)))
        model = {"plugin": "gpt", "layers": 1, "heads": 1, "width": 8, "context": 8}
        table = {"plugin": "text", "path": "text.txt", "context": 8, "stride": 1}
        self.train(
            {
                "model": model,
                "data": {"train": table, "eval": {"holdout": 0.2}},
                "train": {"epochs": 1, "batch": 1},
            }
        )
        windows = self.summary()["steps"], self.summary()["eval"]["samples"]
        # Of 86 windows, 8 on each side of the holdout share bytes with it.
        self.assertIn(windows, [(86 - 17 - 16, 17), (86 - 17 - 8, 17)])

    def test_layer_decay_and_undecayed_vectors_are_timms(self):
        model = timm.create_model("test_vit", num_classes=3, img_size=32, depth=3)
        twin = timm.create_model("test_vit", num_classes=3, img_size=32, depth=3)
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) / 10
        twin.load_state_dict(model.state_dict())
        data = TensorDataset(torch.randn(8, 3, 32, 32), torch.arange(8) % 3)
        optimizer = {
            "kind": "sgd",
            "lr": 0.1,
            "weight_decay": 0.5,
            "layer_decay": 0.6,
            "decay_norms_and_biases": False,
        }
        loss = nn.CrossEntropyLoss()
        self.fit(model, data, {"max_steps": 1, "batch": 8}, {"optimizer": optimizer}, loss=loss)
        groups = param_groups_layer_decay(twin, weight_decay=0.5, layer_decay=0.6)
        loss(twin(data.tensors[0]), data.tensors[1]).backward()
        torch.optim.SGD([it | {"lr": 0.1 * it["lr_scale"]} for it in groups]).step()
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-5, rtol=1e-4)

    def test_stochastic_depth_is_timms(self):
        twin = timm.create_model(
            "resnet18", num_classes=2, drop_path_rate=0.7, zero_init_last=False
        )
        save_file(twin.state_dict(), "start.safetensors")
        images = torch.randn(1, 3, 64, 64)
        np.savez("images.npz", x=images, y=[1])
        model = {"plugin": "resnet", "depth": 18, "drop_path": 0.7, "weights": "start.safetensors"}
        data = {"train": {"plugin": "npy", "path": "images.npz"}}
        self.train({"model": model, "data": data, "train": {"max_steps": 1, "batch": 1}})
        trained, dropped = self.weights(), []
        for name, block in twin.named_modules():
            if getattr(block, "drop_path", None):
                # A block that was skipped has had no gradient.
                dropped.append(trained[f"{name}.conv1.weight"].equal(block.conv1.weight))
                scale = (not dropped[-1]) / (1 - block.drop_path.drop_prob)
                block.drop_path.forward = lambda x, scale=scale: x * scale
        self.assertEqual(set(dropped), {False, True})
        loss = nn.functional.cross_entropy(twin(images), torch.tensor([1]))
        self.assertAlmostEqual(self.losses()[0], loss.item(), delta=1e-4)

    def test_info_nce_on_classes_is_the_supervised_contrastive_loss(self):
        twin, x, y = nn.Linear(5, 4), torch.randn(14, 5), torch.tensor([0, 1, 2] * 4 + [0, 3])
        save_file(
            {f"layers.0.{name}": it for name, it in twin.state_dict().items()}, "start.safetensors"
        )
        np.savez("rows.npz", x=x, y=y)
        model = {"plugin": "mlp", "hidden": [], "outputs": 4, "weights": "start.safetensors"}
        data, train = (
            {"train": {"plugin": "npy", "path": "rows.npz"}},
            {"max_steps": 1, "batch": 14, "micro_batch": 2},
        )
        self.train({"model": model, "data": data, "loss": {"plugin": "info-nce"}, "train": train})
        unit, own = nn.functional.normalize(twin(x)), torch.eye(14, dtype=torch.bool)
        scores = (unit @ unit.T / 0.05).masked_fill(own, -torch.inf).log_softmax(1)
        # The last is alone in its class.
        loss = -sum(scores[nth, (y == y[nth]) & ~own[nth]].mean() for nth in range(13)) / 13
        loss.backward()
        torch.testing.assert_close(
            self.weights()["layers.0.weight"], twin.weight - 0.1 * twin.weight.grad
        )
