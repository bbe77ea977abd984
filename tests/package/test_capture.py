"""What a capture keeps of a model, and what it refuses."""

import inspect
import random
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import trainer
from support import Between, Case, classified, plain
from trainer._capture.ops import OPERATORS


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -context.factor * gradient, None


class SignAndProduct(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        sign = x.sign()
        context.save_for_backward(x, weight, sign)
        return sign, x @ weight

    @staticmethod
    def backward(context, of_sign, of_product):
        x, weight, sign = context.saved_tensors
        through = of_sign.clone()
        through[x.abs() > 1] = 0
        return through * sign + of_product @ weight.t(), 3 * x.t() @ of_product


class Clip(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: gradient.clamp(-0.01, 0.01))


reverse = Reverse.apply


def with_teacher(it, x):
    with torch.no_grad():
        for own, followed in zip(it.teacher.parameters(), it.student.parameters(), strict=True):
            own.data = own.data * 0.9 + followed.data * 0.1
        hint = it.teacher(x)
    return it.student(x) + hint


def with_clamped_weight(it, x):
    with torch.no_grad():
        it.inner.weight.clamp_(-0.2, 0.2)
    return it.inner(x)


def with_buffers(it, x):
    if it.training:
        it.steps += 1
        it.centre = 0.9 * it.centre + 0.1 * x.detach().mean(0)
        it.decay.mul_(0.5)
    return x * it.decay / (it.steps + 1) + it.order.float() + it.mask


def tied():
    model = Between(
        lambda it, x: it.one(it.other(x) @ it.basis), one=nn.Linear(6, 6), other=nn.Linear(6, 6)
    )
    model.other.weight = model.one.weight
    model.register_buffer("basis", torch.randn(6, 6), persistent=False)
    return model


def buffered():
    whole = {
        "steps": torch.tensor(7),
        "order": torch.arange(6, dtype=torch.int32),
        "mask": torch.arange(6) > 2,
    }
    model = Between(with_buffers, centre=torch.randn(6), large=torch.tensor([2**40 + 1]), **whole)
    model.register_buffer("decay", torch.ones(1), persistent=False)
    return model


def everything_else(it, x):
    x = it.frozen(x) * x.clone().detach_() + it.norm(x)
    x = checkpoint(it.inner, x, use_reentrant=True) + checkpoint(
        it.inner, x.sin(), use_reentrant=False
    )
    return x if it.training else x.clamp(0, 1)


KEPT = {
    "custom backward": lambda: Between(
        lambda it, x: sum(SignAndProduct.apply(reverse(x, 0.5), it.weight)),
        weight=nn.Parameter(torch.randn(6, 6)),
    ),
    "teacher": lambda: Between(
        with_teacher, student=nn.Linear(6, 6), teacher=nn.Linear(6, 6).requires_grad_(False)
    ),
    "clamped weight": lambda: Between(with_clamped_weight, inner=nn.Linear(6, 6)),
    "buffers": buffered,
    "ties": tied,
    "frozen, unused, detached, in eval mode and checkpointed": lambda: Between(
        everything_else,
        frozen=nn.Linear(6, 6).requires_grad_(False),
        unused=nn.Linear(2, 2),
        norm=nn.BatchNorm1d(6).eval(),
        inner=nn.Linear(6, 6),
    ),
}


class Kept(Case):
    def test_each_trains_as_in_pytorch(self):
        for name, make in KEPT.items():
            with self.subTest(name):
                run = self.assert_trains_as_pytorch(make(), classified(), F.cross_entropy)
                if name not in ("teacher", "clamped weight"):
                    theirs = sum(loss * size for loss, size in self.evaluated) / 23
                    self.assertAlmostEqual(run.summary["eval"]["loss"], theirs, places=4)

    def test_a_model_that_mixes_samples_takes_each_batch_whole(self):
        for middle, line in (centred, "x - x.mean(0)"), (with_most, "torch.maximum"):
            with self.subTest(middle.__name__):
                model = Between(middle, most=torch.zeros(6))
                with self.refused(trainer.CaptureError, "leave out train.micro_batch", line):
                    self.fit(model, classified(), loss=F.cross_entropy)
                self.assert_trains_as_pytorch(
                    model, classified(50), F.cross_entropy, {"epochs": 1, "batch": 40}
                )

    def test_a_draw_for_each_row_of_two_joined_views_passes_the_check(self):
        def drop_paths(_, x):
            views = torch.cat([x, x.sin()])
            first, second = (views * torch.rand(len(views), 1)).chunk(2)
            return first - second

        run = self.fit(Between(drop_paths), classified(), loss=F.cross_entropy)
        self.assertEqual(run.summary["steps"], 2)

    def test_the_model_is_left_as_it_was(self):
        model = buffered().eval()
        before = {name: it.clone() for name, it in model.state_dict().items()}
        draws = torch.get_rng_state(), random.getstate()
        trainer.capture(model, torch.ones(4, 4), "net")
        torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)
        self.assertFalse(any(it.training for it in model.modules()))
        self.assertTrue(
            torch.equal(draws[0], torch.get_rng_state()) and draws[1] == random.getstate()
        )
        self.assertTrue(all(it.grad is None for it in model.parameters()))


def with_most(it, x):
    it.most.copy_(torch.maximum(it.most, x.detach().amax(0)))
    return x


def centred(it, x):
    # With a weight too large to gather.
    return (x - x.mean(0)).repeat(1, 900) @ it.first.weight[:, :1].repeat(900, 6) / 900


def several(_, x):
    if x.sum() > 0:  # here
        x = x * 2
    x = x + x[x > 0].sum()  # here
    return x * torch.fft.fft(x).abs()  # here


def python_chance(_, x):
    return x * 2 if random.random() < 1e-6 else x  # here


def numpy_chance(_, x):
    factor = np.random.rand()  # here
    return x * factor


def counting(it, x):
    it.calls += 1  # here
    return x * 2 if it.calls > 1000 else x


def remembering(it, x):
    if it.first_seen is None:
        it.first_seen = x.detach()[:1]  # here
    return x - it.first_seen


def own_tensor(it, x):
    it.kept[0].add_(1)  # here
    return x


def seeding(_, x):
    torch.manual_seed(3)  # here
    return x + torch.randn(6)


def clipping(_, x):
    return Clip.apply(x) * 2  # here


def looping(_, x):
    return torch.stack([row * 2 for row in x])  # here


REFUSED = {
    several: ["takes a tensor's value", "depends on values", "fft"],
    python_chance: ["Python's `random`"],
    numpy_chance: ["`numpy.random`"],
    counting: ["`calls`", "buffer"],
    remembering: ["earlier calls"],
    own_tensor: ["outlives `forward`"],
    seeding: ["seeds"],
    clipping: ["linear in the gradient"],
    looping: ["batch size"],
}


class Refused(Case):
    def test_each_problem_has_its_line(self):
        for middle, parts in REFUSED.items():
            lines, first = inspect.getsourcelines(middle)
            places = [
                f"{__file__}:{first + nth}:" for nth, line in enumerate(lines) if "# here" in line
            ]
            model = Between(middle, calls=0, first_seen=None, kept=[torch.zeros(1)])
            with self.subTest(middle.__name__), self.refused(trainer.CaptureError, *parts, *places):
                trainer.capture(model, torch.randn(8, 4), "net")

    def test_a_hook_that_does_nothing_at_first_is_refused(self):
        def clip(gradient):
            return gradient.clamp(-1e6, 1e6)

        for add in [
            lambda it: it.weight.register_hook(clip),
            lambda it: it.weight.register_post_accumulate_grad_hook(clip),
            lambda it: it.register_full_backward_hook(clip),
        ]:
            add((model := plain()).head)
            with self.refused(trainer.CaptureError, "a hook on a gradient", "def clip("):
                trainer.capture(model, torch.randn(8, 4), "net")

    def test_a_planted_wrong_gradient_is_caught(self):
        def tanh(_, x):
            return x.unary("tanh").with_gradient_of(x.unary("tanh") * 1.005)

        parts = [
            "the gradient of `first.",
            "differs by 0.005",
            "module whose gradient differs is `first`",
        ]
        with patch.dict(OPERATORS, tanh=tanh), self.refused(trainer.CaptureError, *parts):
            trainer.capture(plain(), torch.randn(8, 4), "net")

    def test_one_behind_a_weight_of_zero_is_caught(self):
        model = plain()
        nn.init.zeros_(model.head.weight)
        with patch.dict(OPERATORS, tanh=lambda _, x: x.unary("tanh").with_gradient_of(x)):
            self.assertRaises(
                trainer.CaptureError, trainer.capture, model, torch.randn(8, 4), "net"
            )

    def test_a_wrong_output_names_its_module(self):
        model = nn.Sequential(
            nn.Linear(4, 4), nn.Sequential(nn.ReLU(), nn.Sigmoid()), nn.Linear(4, 2)
        )
        planted = patch.dict(OPERATORS, sigmoid=lambda _, x: x.unary("tanh"))
        with (
            planted,
            self.refused(
                trainer.CaptureError, "first module whose output differs is `1.1` (Sigmoid)"
            ),
        ):
            trainer.capture(model, torch.randn(8, 4), "net")

    def test_the_models_own_error_is_raised_as_it_is(self):
        with self.refused(RuntimeError, "shapes cannot be multiplied"):
            trainer.capture(plain(), torch.randn(8, 5), "net")
