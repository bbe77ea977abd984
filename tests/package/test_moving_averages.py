"""`model.moving_averages`, and the example of BYOL on SegFormer."""

import copy
import json
import math
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import tomli_w
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import trainer
from configs import ConfigCase
from support import classified, events, wait_for
from test_cuda import ROOT, two_stand_in_gpus
from trainer._binary import program

EXAMPLE = ROOT / "examples/byol-segformer"
AVERAGE = {"of": "online", "copy": "target", "decay": 0.5, "final_decay": 1.0}
# Six steps of seven micro-batches.
TRAIN = {"epochs": 3, "batch": 21, "micro_batch": 3}


def cosine(first, steps):
    """BYOL's schedule."""
    return [1 - (1 - first) * (math.cos(math.pi * k / steps) + 1) / 2 for k in range(steps)]


def loop(model, batches, optimizer, decays, loss):
    """Plain PyTorch. Gives the losses."""
    losses = []
    for batch, decay in zip(batches, decays, strict=True):
        optimizer.zero_grad()
        (value := loss(batch)).backward()
        optimizer.step()
        with torch.no_grad():
            for own, other in zip(
                model.target.parameters(), model.online.parameters(), strict=True
            ):
                own.mul_(decay).add_(other, alpha=1 - decay)
        losses.append(value.item())
    return losses


class Pair(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.online = nn.Sequential(nn.Linear(4, 6), middle or nn.Tanh(), nn.Linear(6, 3))
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def forward(self, x):
        with torch.no_grad():
            hint = self.target(x)
        return self.online(x) - 0.5 * hint


def part(weights, prefix):
    return {key.removeprefix(prefix): it for key, it in weights.items() if key.startswith(prefix)}


def decays_of(run):
    return [it["decays"][0] for it in events(run, "step")]


class Captured(ConfigCase):
    def average(self, model, *flags, train=TRAIN, average=AVERAGE, keys=(), status=0, **tables):
        """Trains a capture of it by a config, which is quicker than `fit`, and loads the result."""
        features, labels = classified(42).tensors
        np.savez("data.npz", x=features, y=labels)
        trainer.capture(model, features, "net")
        config = {
            "model": {"plugin": "torch", "path": "net", "moving_averages": [average], **dict(keys)},
            "data": {"train": {"plugin": "npy", "path": "data.npz"}},
            "sampler": {"plugin": "sequential"},
            "loss": {"plugin": "cross-entropy"},
            "optimizer": {"kind": "sgd", "lr": 0.1, "weight_decay": 0.01},
            "train": train,
        }
        Path("trainer.toml").write_text(tomli_w.dumps(config | tables))
        done = self.ask("--overwrite", "--out=run", *(flags or ["--device=cpu"]), status=status)
        if not status:
            model.load_state_dict(self.weights(), strict=False)
        return done

    def assert_follows_pytorch(self, model, decays, *flags, **options):
        twin = copy.deepcopy(model)
        self.average(model, *flags, **options)
        optimizer = torch.optim.SGD(twin.online.parameters(), 0.1, weight_decay=0.01)
        batches = list(DataLoader(classified(42), 21)) * 3
        loop(twin, batches, optimizer, decays, lambda it: F.cross_entropy(twin(it[0]), it[1]))
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-5, rtol=0)
        np.testing.assert_allclose(decays_of("run"), decays, atol=1e-12)
        return self.summary()

    def test_a_copy_with_weights_of_its_own_and_a_gradient_left_on(self):
        model = Pair()
        model.target.requires_grad_(True)[0].reset_parameters()
        average = AVERAGE | {"of": "online.", "final_decay": 0.9, "schedule": "linear", "over": 4}
        self.assert_follows_pytorch(model, [0.5, 0.6, 0.7, 0.8, 0.9, 0.9], average=average)

    def test_shards_change_no_bit_on_either_device(self):
        self.enterContext(two_stand_in_gpus())
        model, decays = Pair(), cosine(0.5, 6)
        for device, ranks in [("cpu", 3), ("cuda", 2)]:
            with self.subTest(device):
                whole = self.assert_follows_pytorch(
                    copy.deepcopy(model), decays, f"--device={device}"
                )
                self.assertIn(device, events("run", "started")[0]["device"])
                train = TRAIN | {"shard": True}
                flags = f"--device={device}", f"--ranks={ranks}"
                self.average(copy.deepcopy(model), *flags, train=train)
                self.assertEqual(self.summary()["weights_sha256"], whole["weights_sha256"])
                self.assertTrue(all(self.summary()["micro_batches"]))

    def test_bf16_casts_the_copy_anew_and_as_its_source(self):
        # With no decay the two are equal at every step, so their outputs cancel.
        class Difference(Pair):
            def forward(self, x):
                return 64 * (self.online(x) - self.target(x))

        model = Difference(nn.LayerNorm(6))
        first = model.target[0].weight.clone()
        average = {"of": "online", "copy": "target", "decay": 0}
        self.average(model, train=TRAIN | {"precision": "bf16"}, average=average)
        np.testing.assert_allclose(self.losses(), math.log(3), atol=1e-3)
        self.assertGreater((model.target[0].weight - first).abs().max(), 0.1)

    def test_batch_norm_keeps_its_own_statistics_unless_it_is_in_eval_mode(self):
        whole, model = TRAIN | {"micro_batch": 21}, Pair(nn.BatchNorm1d(6))
        self.assert_follows_pytorch(model, cosine(0.5, 6), train=whole)

        model = Pair(nn.BatchNorm1d(6))
        model.target.eval()
        self.average(model, train=whole | {"max_steps": 1})
        own, source = model.target[1], model.online[1]
        torch.testing.assert_close(own.running_var, (1 + source.running_var) / 2)
        self.assertEqual(own.num_batches_tracked, 1)

    def test_adapters_follow_and_what_is_frozen_stays(self):
        model = Pair()
        first = copy.deepcopy(model.state_dict())
        self.average(model, train=TRAIN | {"max_steps": 1}, keys={"lora": {"rank": 2}})
        own, source = (part(self.weights(), it) for it in ("target.0.", "online.0."))
        self.assertTrue(torch.equal(own["weight"], first["target.0.weight"]))
        torch.testing.assert_close(own["lora_A.weight"], source["lora_A.weight"], atol=1e-3, rtol=0)
        self.assertGreater(source["lora_B.weight"].abs().max(), 0)
        self.assertTrue(torch.equal(own["lora_B.weight"], source["lora_B.weight"] / 2))

    def test_a_copy_that_starting_weights_lack_starts_as_its_source(self):
        model, given = Pair(), Pair().online.state_dict(prefix="online.")
        save_file(given, "given.safetensors")
        keys = {"weights": "given.safetensors", "trainable": ["online.2.*"]}
        self.average(model, train=TRAIN | {"max_steps": 0}, keys=keys)
        torch.testing.assert_close(model.target.state_dict(), part(given, "online."))

    def test_it_follows_the_trained_weights_and_not_their_own_average(self):
        second = copy.deepcopy(first := Pair())
        self.average(first)
        optimizer = {"kind": "sgd", "lr": 0.1, "weight_decay": 0.01, "ema_decay": 0.5}
        self.average(second, optimizer=optimizer)
        torch.testing.assert_close(first.target.state_dict(), second.target.state_dict())
        self.assertFalse(torch.equal(first.online[0].weight, second.online[0].weight))

    def test_parts_that_do_not_match_are_refused(self):
        wider, longer, shared, moved = Pair(), Pair(), Pair(), Pair()
        wider.target[0], wider.target[2] = nn.Linear(4, 5), nn.Linear(5, 3)
        longer.online.append(nn.Linear(3, 3))
        shared.target = shared.online
        moved.target[0].register_forward_pre_hook(lambda it, _: it.bias.mul_(0.9).is_leaf and None)
        for model, words in [
            (wider, "`target.0.weight` is [5, 4], and `online.0.weight` is [6, 4]"),
            (longer, "`online.3.weight` is trained, and the model has no `target.3.weight`"),
            (shared, "`target` would never move"),
            (moved, "the model changes `target.0.bias` by itself"),
        ]:
            with self.subTest(words):
                self.assert_says(self.average(model, status=2), "moving_averages.0", words)


class Configs(ConfigCase):
    def setUp(self):
        super().setUp()
        features, labels = classified(42).tensors
        np.savez("data.npz", x=features, y=labels)

    def mlp(self, *averages, **tables):
        model = {"plugin": "mlp", "hidden": [6]} | tables.pop("model", {})
        usual = {"data": {"train": {"plugin": "npy", "path": "data.npz"}}, "train": TRAIN}
        return usual | tables | {"model": model | {"moving_averages": list(averages)}}

    def test_a_copy_that_the_model_lacks_is_made_and_saved(self):
        optimizer = {"kind": "sgd", "lr": 0.1, "ema_decay": 0.5}
        self.train(self.mlp(), out="plain")
        self.train(self.mlp(optimizer=optimizer), out="averaged")
        said = self.train(self.mlp({"of": "", "copy": "ema", "decay": 0.5}))
        self.assert_says(said, "`ema` is a moving average of the model", "only saved")
        wanted = {f"ema.{name}": it for name, it in self.weights("averaged").items()}
        torch.testing.assert_close(self.weights(), self.weights("plain") | wanted, atol=0, rtol=0)

        last = max(self.weights("plain"))
        self.train(self.mlp({"of": "", "copy": "ema", "decay": 0.5}, model={"trainable": [last]}))
        saved = self.weights()
        differing = [name for name, it in part(saved, "ema.").items() if not it.equal(saved[name])]
        self.assertEqual(differing, [last])

    def test_a_decay_takes_the_place_of_a_models_own(self):
        np.savez("images.npz", x=torch.randn(42, 1, 8, 8), y=np.arange(42) % 3)
        views = [{"plugin": "copy", "to": "view"}, {"plugin": "flip", "field": "view"}]
        data = {"train": {"plugin": "npy", "path": "images.npz", "transforms": views}}
        model = {"plugin": "byol", "channels": [4], "hidden": 8, "projection": 4}
        config = {"data": data, "loss": {"plugin": "byol"}, "train": TRAIN}
        self.train(config | {"model": model | {"decay": 0.5}}, out="own")
        both = [{"of": it, "copy": f"target.{it}", "decay": 0.5} for it in ("encoder", "projector")]
        self.train(config | {"model": model | {"moving_averages": both}}, "--ranks=3")
        self.assert_same_bits("own", "run")

        swapped = [{"of": "target.encoder", "copy": "encoder", "decay": 0.5}]
        said = self.train(config | {"model": model | {"moving_averages": swapped}}, status=2)
        self.assert_says(said, "swap `of` and `copy`")

    def test_a_step_that_is_not_finite_moves_nothing_and_can_be_replayed(self):
        features, labels = classified(63).tensors
        np.savez("data.npz", x=features[:42], y=labels[:42])
        config = self.mlp(
            {"of": "", "copy": "ema", "decay": 0.5},
            sampler={"plugin": "sequential"},
            train=TRAIN | {"epochs": 1},
        )
        self.train(config, out="without")
        # Finite in the file, and not in the model.
        huge = torch.full((21, 4), 3e38)
        np.savez("data.npz", x=torch.cat([features[:21], huge, features[21:42]]), y=labels)
        self.train(config, "--ranks=3")
        self.assertEqual(["skipped" in it for it in events("run", "step")], [False, True, False])
        self.assert_same_bits("without", "run")
        number = events("run", "fault")[0]["number"]
        self.assert_says(self.ask("replay", "run", f"--fault={number}", status=3), "finite")

    def test_a_schedule_is_part_of_the_run(self):
        average, longer = {"of": "", "copy": "ema", "decay": 0.5}, "--set=train.epochs=4"
        self.train(self.mlp(average))
        self.ask("--device=cpu", "--out=run", longer)
        self.assertEqual(decays_of("run"), [0.5] * 8)

        self.train(self.mlp(average | {"final_decay": 1.0}))
        self.assert_says(self.ask("--out=run", longer, status=2), "or decays so far")
        other = "--set=model.moving_averages.0.decay=0.75"
        self.assert_says(self.ask("--out=run", other, status=2), "decay was 0.5")
        self.ask("--device=cpu", "--from=run", "--out=next", longer, other)
        np.testing.assert_allclose(decays_of("next"), cosine(0.75, 8)[6:])

    def test_bad_settings_are_refused_by_key(self):
        good = {"of": "", "copy": "ema", "decay": 0.5}
        for averages, words in [
            ([good | {"decay": 1.5}], ["moving_averages.0.decay", "0 to 1"]),
            ([good | {"decay": 1}], ["never move"]),
            ([good | {"final_decay": math.nan}], ["final_decay"]),
            ([good | {"over": "2 epochs"}], ["need a decay to end at"]),
            ([good | {"schedule": "step"}], ["moving_averages.0.schedule", "cosine"]),
            ([good | {"copy": ""}], ["needs a name"]),
            ([good | {"copy": "__metadata__"}], ["cannot be saved"]),
            ([good | {"of": "body"}], ["moving_averages.0", "the model has no `body`; it has `"]),
            ([good, good | {"of": "ema", "copy": "slow"}], ["moving_averages.1.of", "in the copy"]),
            ([good, good], ["in the copy `ema` already"]),
            ([{"of": "", "copy": "ema"}], ["missing field `decay`"]),
        ]:
            with self.subTest(words[-1]):
                self.assert_says(self.train(self.mlp(*averages), status=2), *words)


class Example(ConfigCase):
    def setUp(self):
        super().setUp()
        self.enterContext(patch.object(sys, "path", [str(EXAMPLE), *sys.path]))

    def script(self, name, *flags):
        """In this process, which has imported transformers already."""
        with patch.object(sys, "argv", [name, "--device=cpu", "--set=data=data", *flags]):
            runpy.run_path(str(EXAMPLE / name), run_name="__main__")

    def test_ten_steps_follow_a_plain_loop(self):
        from common import read_settings
        from pretrain import Byol, SegformerConfig

        settings = read_settings(["encoder.drop_path_rate=0.0"])
        model = Byol(SegformerConfig(**settings["encoder"]), **settings["heads"])
        twin, start = copy.deepcopy(model), copy.deepcopy(model.target.state_dict())
        pixels = torch.randint(256, (80, 2, 3, 32, 32), dtype=torch.uint8)
        data = [{"first": first.clone(), "second": second.clone()} for first, second in pixels]

        sgd = {"lr": 0.02, "momentum": 0.9}
        config = {
            "model": {"moving_averages": [AVERAGE | {"decay": 0.8}]},
            "optimizer": {"kind": "sgd", **sgd},
        }
        self.fit(model, data, {"epochs": 1, "batch": 8}, config, profile=True)
        self.assertTrue(json.loads(Path("run/trace.json").read_text()))
        optimizer = torch.optim.SGD(twin.parameters(), **sgd)
        losses = loop(twin, DataLoader(data, 8), optimizer, cosine(0.8, 10), lambda it: twin(**it))
        np.testing.assert_allclose(self.losses(), losses, atol=1e-5, rtol=0)
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-5, rtol=0)
        name = "projector.3.weight"
        self.assertGreater((model.target.state_dict()[name] - start[name]).abs().max(), 1e-3)

    def test_the_guide_ends_on_the_same_bits_through_faults_with_the_profiler_on(self):
        making = [sys.executable, "-m", "make_data", "byol-segformer", "--count=224"]
        making += ["--out", Path("data").resolve()]
        subprocess.run(making, cwd=EXAMPLE.parent, check=True, stdout=subprocess.DEVNULL)
        changes = [
            "train={epochs = 4, batch = 14, micro_batch = 2, eval_every_steps = 8}",
            "scheduler={plugin = 'plateau', patience = 0, threshold = 0.5}",
            "limits.trace_size=64KiB",
        ]
        self.script("pretrain.py", "--out=calm", *(f"--set=pretrain.{it}" for it in changes))

        def wait_for_step(step):
            wait_for("steps", lambda: len(events("run", "step")) >= step or process.poll())

        words = ["--config=calm/config.toml", "--out=run", "--allow-python", "--device=cpu"]
        words += ["--ranks=3", "--profile"]
        process = self.start(
            "-c", "import os, sys; os.execv(sys.argv[1], sys.argv[1:])", program(), *words
        )
        wait_for_step(3)
        os.kill(events("run", "rank_started")[1]["pid"], signal.SIGKILL)
        wait_for("its replacement", lambda: len(events("run", "rank_joined")) > 3)
        wait_for_step(len(events("run", "step")) + 3)
        process.terminate()
        self.assert_exit(process, 128 + signal.SIGTERM)
        self.assert_says(self.ask(*words), "the trace ends here")

        self.assertEqual([it["kind"] for it in events("run", "fault")], ["rank_exit"])
        self.assertTrue(0 < events("run", "resumed")[0]["step"] < 64)
        self.assertTrue(json.loads(Path("run/trace.json").read_text()))
        self.assertLessEqual(Path("run/trace.json").stat().st_size, 64 << 10)
        np.testing.assert_allclose(decays_of("run"), cosine(0.98, 64))
        rates = [it["lr"] for it in events("run", "step")]
        self.assertLess(rates[-1], rates[0])

        self.assert_same_bits("calm", "run")

        short = "--set=segment.train={max_steps = 2, batch = 7}"
        self.script("segment.py", "--out=head", "--encoder=calm/encoder", short)
        self.assertTrue(0 < self.summary("head")["eval"]["mean_iou"] < 1)
        pretrained = part(self.weights("calm"), "online.encoder.")
        self.assertTrue(pretrained)
        frozen = part(self.weights("head"), "net.segformer.")
        torch.testing.assert_close(frozen, pretrained, atol=0, rtol=0)
