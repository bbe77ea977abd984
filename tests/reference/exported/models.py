"""Models as PyTorch's users write them, each with the samples that it takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional

CLASSES, WORDS = 5, 30


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(3, 4), block(4, 8), block(8, 16)])
        self.grow = nn.ModuleList(
            [nn.ConvTranspose2d(16, 8, 2, 2), nn.ConvTranspose2d(8, 4, 3, 2, 1, output_padding=1)]
        )
        self.up = nn.ModuleList([block(16, 8), block(8, 4)])
        self.head = nn.Conv2d(4, CLASSES, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(down(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


class Encoder(nn.Module):
    """Word 0 is padding. The layers start as copies of one another."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, 16)
        self.register_buffer("places", torch.randn(64, 16))
        layer = nn.TransformerEncoderLayer(16, 4, 32, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(16, CLASSES)

    def forward(self, words):
        x = self.words(words) * math.sqrt(16) + self.places[: words.size(1)]
        return self.head(self.encoder(x, src_key_padding_mask=words == 0).mean(1))


class Tagger(nn.Module):
    def __init__(self, padding=0):
        super().__init__()
        self.words = nn.Embedding(WORDS, 8, padding_idx=padding)
        self.lstm = nn.LSTM(8, 12, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(24, CLASSES)

    def forward(self, words):
        return self.head(self.lstm(self.words(words))[0]).transpose(1, 2)


class Oddities(nn.Module):
    """All that a state dictionary can hold, or leave out, beside plain parameters."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, 8)
        self.fixed = nn.Linear(8, 8).requires_grad_(False)
        self.norm = nn.BatchNorm1d(8, momentum=0.3)
        self.bare = nn.BatchNorm1d(8, affine=False)
        self.gru = nn.GRU(8, 8, batch_first=True)
        self.head = nn.Linear(8, WORDS, bias=False)
        self.head.weight = self.words.weight
        self.register_buffer("gain", torch.rand(8) + 0.5)
        self.register_buffer("order", torch.randperm(8))
        self.register_buffer("unsaved", torch.randn(8), persistent=False)
        self.plain = torch.randn(8)
        self.norm.num_batches_tracked += 7

    def forward(self, words):
        x = self.fixed(self.words(words)) * self.gain + self.unsaved + self.plain
        x = self.bare(self.norm(x[..., self.order].transpose(1, 2)).tanh()).transpose(1, 2)
        return self.head(self.gru(x)[0]).transpose(1, 2)


class Medley(nn.Module):
    """Everyday functions, each of which is exported as a chain of operators."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding="same", padding_mode="reflect")
        self.groups, self.slope = nn.GroupNorm(2, 8), nn.PReLU()
        self.each = nn.InstanceNorm2d(8, affine=True)
        self.head = nn.LazyLinear(CLASSES)
        self(torch.randn(2, 3, 6, 6))

    def forward(self, x):
        x = functional.silu(self.groups(self.conv(x)))
        assigned = x.clone()
        assigned[:, :2] = x[:, 2:4] * x[:, 4:6].detach()
        parts = [
            assigned,
            *x.chunk(2, 1),
            self.slope(self.each(x)),
            x.roll(1, 2).flip(3).cumsum(1).std(1),
            x.gather(1, x.argmax(1, keepdim=True)),
            torch.einsum("bchw,bdhw->bcd", x, x) / 36,
            functional.interpolate(x, scale_factor=2, mode="bilinear"),
            functional.interpolate(x, size=(5, 4)),
            functional.pixel_shuffle(functional.normalize(x, dim=1), 2),
            functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            functional.max_pool2d(x, 3, 2, ceil_mode=True),
            functional.scaled_dot_product_attention(x, x, x, is_causal=True),
        ]
        return self.head(torch.cat([part.flatten(1) for part in parts], 1) / 10).log_softmax(1)


class Moody(nn.Module):
    """Layers that differ between the modes. `spare` is never used."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4)
        self.fixed, self.spare = nn.BatchNorm2d(4), nn.Linear(2, 2)
        self.attention = nn.MultiheadAttention(4, 2, dropout=0.5, batch_first=True)
        self.head = nn.Linear(4, CLASSES)

    def train(self, mode=True):
        super().train(mode).fixed.eval()
        return self

    def forward(self, x):
        x = self.norm(self.conv(x)) + self.norm(self.conv(x.flip(2)))
        x = functional.dropout2d(self.fixed(x), 0.3, self.training).flatten(2).transpose(1, 2)
        x = self.attention(x, x, x, need_weights=False)[0].mean(1)
        return self.head(functional.dropout(x, 0.4, self.training))


class Paths(nn.Module):
    """Stochastic depth as timm and SegFormer write it, the first with and without its scaling."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(6, 6), nn.Linear(6, CLASSES)

    def forward(self, x):
        x = self.first(x)
        if self.training:
            shape = (x.shape[0], 1, 1)
            x = x * x.new_empty(shape).bernoulli_(0.8).div_(0.8)
            x = x * x.new_empty(shape).bernoulli_(0.7)
            x = x.div(0.6) * (0.6 + torch.rand(shape)).floor_()
        return self.head(x.mean(1))


class Steep(nn.Module):
    """Arguments at which `exp` overflows, and a matrix that is not saved, beside a tie."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, CLASSES)
        self.second.weight = self.first.weight
        self.register_buffer("basis", torch.randn(6, 6), persistent=False)
        self.register_buffer("order", torch.randperm(6))
        self.register_buffer("is_kept", torch.arange(6) > 0)
        self.register_buffer("hashes", (torch.arange(6) - 2) * 3**37 + 5)
        self.register_buffer("floor", torch.full((CLASSES,), -math.inf))

    def forward(self, x):
        x = 200 * self.second(self.first(x.mean(1))[:, self.order] @ self.basis) * self.is_kept
        gains = self.hashes % 7 + self.hashes.fmod(-3) + self.hashes // 1_000_003 % 2
        x = (functional.logsigmoid(x) + torch.logaddexp(x, x.flip(1))) * gains / 1000
        return self.head(x).maximum(self.floor)


class Twice(nn.Module):
    """One batch norm on two views."""

    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(3, momentum=0.3), nn.Linear(18, CLASSES)

    def forward(self, x):
        return self.head((self.norm(x) * self.norm(2 * x + 1)).flatten(1))


class Around(nn.Module):
    """A function whose lines the file does not have, between two layers."""

    def __init__(self, function):
        super().__init__()
        self.first, self.head = nn.Linear(6, 6), nn.Linear(6, CLASSES)
        self.function = function
        self.register_buffer("centre", torch.zeros(6))

    def forward(self, x):
        return self.head(self.function(self, self.first(x.mean(1))))


def hidden_detach(_, x):
    return x * x.clone().detach_()


def counting(module, x):
    module.centre.add_(1)
    return x - module.centre


def centred(_, x):
    return x - x.mean(0)


def attending(_, x):
    return (x @ x.T).softmax(1) @ x


class Detaching(nn.Linear):
    def forward(self, x):
        return super().forward(x.mean(1)).clone().detach_()


def ending_in(layer):
    return lambda: nn.Sequential(nn.Linear(6, 6), layer(), nn.Flatten(), nn.Linear(18, CLASSES))


def small():
    return nn.Sequential(
        block(3, 4), block(4, 4), nn.Flatten(), nn.Dropout(), nn.Linear(144, CLASSES)
    )


def attention_dropout():
    model = Encoder()
    model.encoder.layers[0].self_attn.dropout = 0.5
    return model


def channel_dropout():
    return nn.Sequential(nn.Dropout2d(), nn.Flatten(), nn.Linear(108, CLASSES))


def calmed(model):
    """On so few pixels, a fresh deep net magnifies rounding until PyTorch cannot follow itself."""
    for norm in filter(lambda it: isinstance(it, nn.BatchNorm2d), model.modules()):
        nn.init.uniform_(norm.weight, 0.5, 1)
        nn.init.uniform_(norm.bias, 1, 2)
    return model


def resnet18():
    from torchvision import models

    return calmed(models.resnet18(num_classes=CLASSES))


def mobilenet_v2():
    from torchvision import models

    return calmed(models.mobilenet_v2(num_classes=CLASSES, dropout=0.0))


def vit():
    from torchvision import models

    model = models.VisionTransformer(16, 4, 2, 2, 16, 32, num_classes=CLASSES)
    # It starts at zero, which would leave all else without a first gradient.
    nn.init.normal_(model.heads.head.weight, std=0.3)
    return model


@dataclass
class Job:
    model: Callable[[], nn.Module]
    # One sample's shapes. An input with one axis holds words.
    input: tuple[int, ...]
    target: tuple[int, ...] = ()

    def samples(self, count):
        targets = torch.randint(CLASSES, (count, *self.target))
        targets.view(-1)[:CLASSES] = torch.arange(CLASSES)[: targets.numel()]
        if len(self.input) > 1:
            return torch.randn(count, *self.input), targets
        words = torch.randint(1, WORDS, (count, *self.input))
        words[::2, -2:] = 0
        return words, targets


JOBS = {
    "resnet18": Job(resnet18, (3, 40, 40)),
    "mobilenet_v2": Job(mobilenet_v2, (3, 40, 40)),
    "vit": Job(vit, (3, 16, 16)),
    "unet": Job(UNet, (3, 16, 12), (16, 12)),
    "encoder": Job(Encoder, (7,)),
    "tagger": Job(Tagger, (7,), (7,)),
    "plain-tagger": Job(lambda: Tagger(None), (7,), (7,)),
    "medley": Job(Medley, (3, 6, 6)),
    "attention-dropout": Job(attention_dropout, (7,)),
    "channel-dropout": Job(channel_dropout, (3, 6, 6)),
    "moody": Job(Moody, (3, 6, 6)),
    "paths": Job(Paths, (3, 6)),
    "steep": Job(Steep, (3, 6)),
    "detaching": Job(lambda: Detaching(6, CLASSES), (3, 6)),
    "alpha": Job(ending_in(nn.AlphaDropout), (3, 6)),
    "tracking": Job(ending_in(lambda: nn.InstanceNorm1d(3, track_running_stats=True)), (3, 6)),
    "twice": Job(Twice, (3, 6)),
    **{
        it.__name__: Job(partial(Around, it), (3, 6))
        for it in [hidden_detach, counting, centred, attending]
    },
    "small": Job(small, (3, 6, 6)),
    "oddities": Job(Oddities, (7,), (7,)),
}
