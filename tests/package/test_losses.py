"""A loss means what it means on the whole batch, however that is cut."""

import json
import subprocess
import tomllib
from pathlib import Path

import torch
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

import trainer
from support import Between, Case, classified, events, plain
from trainer._binary import program


def dice(scores, target):
    chances, wanted = scores.softmax(1), F.one_hot(target, 3).float()
    return 1 - (2 * (chances * wanted).sum(0) / (chances.sum(0) + wanted.sum(0) + 1)).mean()


def contrastive(output, _):
    one, other = F.normalize(output), F.normalize(output.roll(1, 1))
    return F.cross_entropy(one @ other.T / 0.5, torch.arange(len(output)))


def hungarian(output, target):
    costs = (output[:, :1] - target.float()[None]) ** 2 + output[:, 1:2].abs()
    rows, columns = linear_sum_assignment(costs.detach().numpy())
    return costs[rows, columns].mean()


def masked_mean(scores, target):
    mask = target > 0
    return (F.cross_entropy(scores, target, reduction="none") * mask).sum() / mask.sum().clamp(
        min=1
    )


def several_terms(scores, target):
    parts = [F.cross_entropy(scores, target, ignore_index=1), scores.square().mean(0).sum() / 7]
    return (
        torch.stack(parts).mean()
        + 0.01 * F.l1_loss(scores, scores.flip(1).detach(), reduction="sum")
        + 1
    )


WEIGHTED = nn.CrossEntropyLoss(torch.tensor([1.0, 5, 0.2]), label_smoothing=0.1)


class Learned(Between):
    """It returns its own loss, which has a parameter and couples the samples."""

    def __init__(self):
        super().__init__(lambda _, x: x.tanh(), temperature=nn.Parameter(torch.tensor(0.5)))

    def forward(self, x, target):
        output = super().forward(x)
        return (
            ((output @ output.T / self.temperature.exp()).softmax(1) * (target == target[:, None]))
            .sum(1)
            .mean()
        )


def padded(items):
    tokens = pad_sequence(items, batch_first=True, padding_value=-100)
    return tokens.clamp(min=0), tokens


class Losses(Case):
    def form(self):
        config = tomllib.loads(Path("run/config.toml").read_text())
        captured = json.loads(Path(config["model"]["path"], "graph.json").read_text())
        return config["loss"]["plugin"], [per for _, per in captured["terms"]]

    def test_sums_and_counts(self):
        for loss, counts in [
            (WEIGHTED, ["count_1"]),
            (masked_mean, ["count_1"]),
            (several_terms, ["count_1", "count_2", "1"]),
        ]:
            with self.subTest(loss):
                self.assert_trains_as_pytorch(plain(), classified(), loss, ranks=2)
                self.assertEqual(self.form(), ("torch", counts))

    def test_a_penalty_on_the_weights_counts_once(self):
        model = plain()
        twin = plain()
        twin.load_state_dict(model.state_dict())

        def loss(it):
            return lambda scores, target: (
                F.cross_entropy(scores, target) + sum(own.square().sum() for own in it.parameters())
            )

        self.fit(model, classified(20), loss=loss(model))
        loss(twin)(twin(classified(20).tensors[0]), classified(20).tensors[1]).backward()
        torch.optim.SGD(twin.parameters(), 0.1, weight_decay=0.01).step()
        torch.testing.assert_close(model.state_dict(), twin.state_dict())

    def test_a_mean_over_tokens_of_unequal_lengths(self):
        texts = [torch.randint(9, (2 + nth * 5 % 7,)) for nth in range(23)]
        model = nn.Sequential(nn.Embedding(9, 4, padding_idx=0), nn.Linear(4, 9))
        self.assert_trains_as_pytorch(
            model,
            texts,
            lambda scores, tokens: F.cross_entropy(scores.mT, tokens),
            collate_fn=padded,
        )

    def test_losses_of_the_whole_batch(self):
        for make, loss, form in [
            (plain, dice, ("torch", ["whole batch"])),
            (plain, contrastive, ("torch", ["whole batch"])),
            (Learned, None, ("torch", ["whole batch"])),
            (plain, hungarian, ("python", [])),
        ]:
            with self.subTest(loss):
                run = self.assert_trains_as_pytorch(make(), classified(), loss, ranks=2)
                self.assertEqual(self.form(), form)
                theirs = sum(loss * size for loss, size in self.evaluated) / 23
                self.assertAlmostEqual(run.summary["eval"]["loss"], theirs, places=4)
                again = subprocess.run(
                    [program(), "eval", "run", "--json", "--allow-python", "--device=cpu"],
                    capture_output=True,
                    check=True,
                )
                self.assertAlmostEqual(json.loads(again.stdout)["loss"], theirs, places=4)

    def test_a_gathered_step_has_the_same_bits_on_any_ranks(self):
        def bits(ranks, **more):
            torch.manual_seed(0)
            model = Between(
                lambda it, x: it.drop(it.norm(x)), norm=nn.BatchNorm1d(6), drop=nn.Dropout()
            )
            train = {"epochs": 2, "batch": 21, "micro_batch": 3, **more}
            run = self.fit(model, classified(42), train, loss=dice, ranks=ranks)
            self.assertEqual(model.norm.num_batches_tracked, 4)
            self.assertTrue(all(run.summary["micro_batches"]))
            return run.summary["weights_sha256"]

        self.assertEqual(len({bits(1), bits(3), bits(7), bits(2, shard=True)}), 1)

    def test_a_list_of_targets_reaches_a_loss_in_python(self):
        def loss(output, targets):
            return sum(
                (row[: len(it["values"])] - it["values"]).square().sum()
                for row, it in zip(output, targets, strict=True)
            ) / sum(len(it["values"]) for it in targets)

        data = [(torch.randn(4), {"values": torch.randn(nth % 4)}) for nth in range(1, 24)]
        self.assert_trains_as_pytorch(
            plain(),
            data,
            loss,
            collate_fn=lambda items: (torch.stack([x for x, _ in items]), [y for _, y in items]),
            ranks=2,
        )
        self.assertEqual(len(events("run", "step")), 2)

    def test_a_loss_in_python_may_not_read_parameters(self):
        model = plain()
        with self.refused(trainer.CaptureError, "reads parameters", "linear_sum_assignment"):
            self.fit(
                model, classified(), loss=lambda *both: hungarian(*both) + model.head.bias.sum()
            )

    def test_a_standard_loss_serves_too(self):
        data = TensorDataset(*classified(20).tensors)
        model, twin = plain(), plain()
        twin.load_state_dict(model.state_dict())
        self.fit(model, data, config={"loss": {"plugin": "cross-entropy"}})
        self.fit(twin, data, loss=F.cross_entropy)
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
