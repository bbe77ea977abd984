"""An untrained copy of a trained module moves, is declared fixed, or is refused."""

import copy
import json
import re
import tomllib
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import trainer
from configs import ConfigCase
from support import Between, Case, classified


def block():
    return nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 6))


def frozen(module):
    return copy.deepcopy(module).requires_grad_(False)


def taught(update=lambda _: None, online=None, target=None):
    def middle(it, x):
        with torch.no_grad():
            if it.training:
                update(it)
            hint = it.target(x)
        return it.online(x) + hint

    online = online or block()
    return Between(middle, online=online, target=target or frozen(online))


def assigned(it):
    for own, other in zip(it.target.parameters(), it.online.parameters(), strict=True):
        own.data = 0.9 * own.data + 0.1 * other.data


def loaded(it):
    own, other = it.target.state_dict(), it.online.state_dict()
    it.target.load_state_dict({name: own[name].lerp(other[name], 0.1) for name in own})


def replaced(it):
    it.target[0].weight = nn.Parameter(it.target[0].weight.lerp(it.online[0].weight, 0.1), False)


def copied_again(it):
    it.target = frozen(it.online)


class Copies(Case):
    def train(self, model, config=None, **options):
        return self.fit(model, classified(), None, config, loss=F.cross_entropy, **options)

    def advice(self, model, config=None):
        """The two lines to paste."""
        with self.assertRaises(trainer.ConfigError) as caught:
            self.train(model, config)
        moving, fixed = re.findall(r'(?:"model": |fixed_copies=)(.*)', str(caught.exception))
        return json.loads(moving), json.loads(fixed)

    def found_by_capture(self, model):
        trainer.capture(model, classified().tensors[0], "net")
        found = json.loads(Path("net/graph.json").read_text()).get("copies", [])
        return [(it["of"], it["copy"]) for it in found]

    def test_each_line_of_the_refusal_does_what_it_says(self):
        model = taught()
        first, (moving, fixed) = copy.deepcopy(model.target.state_dict()), self.advice(model)
        self.assert_trains_as_pytorch(model, classified(), F.cross_entropy, fixed_copies=fixed)
        self.train(model, {"model": moving})
        self.assertFalse(any(it.equal(first[key]) for key, it in model.target.state_dict().items()))
        with self.refused(trainer.ConfigError, "fixed_copies", "no submodule `teacher`"):
            self.train(model, fixed_copies=["teacher"])
        with self.refused(trainer.ConfigError, "must be a list"):
            self.train(model, {"model": {"moving_averages": moving["moving_averages"][0]}})

    def test_it_is_found_however_it_was_made(self):
        online = block()
        longer = nn.Sequential(*online, nn.Linear(6, 6))
        unused = Between(lambda it, x: it.online(x), online=online, target=frozen(online))
        for name, model, parts in [
            ("under no_grad alone", taught(online=online, target=copy.deepcopy(online)), [""]),
            ("with other weights", taught(target=frozen(block())), [""]),
            ("never run", unused, [""]),
            (
                "without the predictor",
                taught(online=longer, target=frozen(online)),
                [".0", ".1", ".3"],
            ),
        ]:
            with self.subTest(name):
                found = self.found_by_capture(model)
                self.assertEqual(found, [(f"online{it}", f"target{it}") for it in parts])

    def test_a_setting_that_misses_some_of_it_is_refused(self):
        for parts, left in [
            ({"online": "traget"}, ["target"]),
            ({f"online.{n}": f"target.{n}" for n in "03"}, ["target.1"]),
        ]:
            averages = [{"of": of, "copy": it, "decay": 0.9} for of, it in parts.items()]
            self.assertEqual(
                self.advice(taught(), {"model": {"moving_averages": averages}})[1], left
            )

    def test_frozen_layers_of_a_stack_are_no_copies(self):
        layer = block()
        for first in frozen(layer), frozen(block()):
            model = Between(lambda it, x: it.layers(x), layers=nn.Sequential(first, layer))
            self.assertEqual(self.found_by_capture(model), [])

    def test_an_update_in_forward_works_or_is_refused(self):
        self.assert_trains_as_pytorch(taught(assigned), classified(), F.cross_entropy)
        self.assertEqual(self.found_by_capture(taught(loaded)), [])
        for update in replaced, copied_again:
            words = "`forward` replaces the parameter `target.0.weight`"
            with self.subTest(update.__name__), self.refused(trainer.CaptureError, words):
                self.found_by_capture(taught(update))


class Configs(ConfigCase):
    def setUp(self):
        super().setUp()
        features, labels = classified().tensors
        np.savez("data.npz", x=features, y=labels)
        self.model = taught()
        trainer.capture(self.model, features, "net")

    def train_with(self, keys, status=0):
        config = {
            "model": {"plugin": "torch", "path": "net", **keys},
            "data": {"train": {"plugin": "npy", "path": "data.npz"}},
            "train": {"max_steps": 2, "batch": 8},
        }
        return self.train(config, status=status)

    def moved(self):
        """The layers of the copy that the run has changed."""
        first, last = self.model.target.state_dict(), self.weights()
        return {key[0] for key, it in first.items() if not it.equal(last[f"target.{key}"])}

    def test_each_line_of_the_refusal_does_what_it_says(self):
        said = self.train_with({}, status=2)
        self.assert_says(said, "`target` is an untrained copy of `online`")
        self.assertFalse(Path("run/events.jsonl").exists())
        moving, fixed = map(tomllib.loads, re.findall(r"\[model]: (.*?])", said.stderr))
        self.train_with(fixed)
        self.assertEqual(self.moved(), set())
        self.train_with(moving)
        self.assertEqual(self.moved(), set("013"))
        self.assertTrue(self.predict("--input=data.npz"))

    def test_a_setting_that_misses_some_of_it_is_refused(self):
        averages = [{"of": f"online.{n}", "copy": f"target.{n}.", "decay": 0.9} for n in "03"]
        said = self.train_with({"moving_averages": averages}, status=2)
        self.assert_says(said, 'add to `moving_averages`: { of = "online.1.weight"')
        fixed = tomllib.loads(re.findall(r"fixed_copies = .*?]", said.stderr)[0])
        self.train_with({"moving_averages": averages} | fixed)
        self.assertEqual(self.moved(), set("03"))

        misspelt = {"moving_averages": [{"of": "online", "copy": "targe", "decay": 0.9}]}
        self.assert_says(self.train_with(misspelt, status=2), 'fixed_copies = ["target"]')
        said = self.train_with({"fixed_copies": ["targe"]}, status=2)
        self.assert_says(said, "model.fixed_copies", "the model has no `targe`")
