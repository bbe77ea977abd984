"""Each rule, through the capture's own comparison with PyTorch, forward and backward."""

import torch
from torch import nn
from torch.nn import functional as F

import trainer
from support import Case


def written(x):
    out = torch.zeros(x.shape[0], 5, 6)
    out[:, 1:3] = x[:, :2]
    out[:, 0, ::2] += x[:, 3, :3]
    out.transpose(1, 2)[:, 0].mul_(2)
    out[:, 4, [1, 3]] = x[:, 4, :2]
    return out


def written_into_a_constant(x):
    total = torch.zeros(1)
    total += 2
    grid = torch.ones(5, 6)
    row = grid[1]
    grid *= total.item()
    return x * grid + row


def masked(x):
    x = x.clone()
    x[x > 1] = 0.5
    x[x[:, :, 0] < 0] = torch.arange(6.0)
    return x.masked_fill(x.abs() < 0.1, -1)


def integers(x):
    whole = (x * 9).long()
    large = whole * 1_000_000_007_777
    parts = [
        whole // 4,
        whole % -3,
        whole.fmod(4),
        whole.abs() ** 2,
        whole.clamp(-2, 3),
        large % 1013,
        large // 999_983 % 7,
    ]
    parts += [
        whole.div(-4, rounding_mode="trunc"),
        whole.cumsum(1),
        (whole > 0) & (whole < 5) | ~(whole != -1),
    ]
    return x * sum(part.float() * (nth + 1) for nth, part in enumerate(parts))


def kinks(x):
    on = x - x.detach() + x.detach().round()
    parts = [
        on.clamp(-1, 1),
        F.hardtanh(on),
        F.relu6(on * 6),
        F.leaky_relu(on),
        on.abs(),
        F.hardswish(on * 2),
    ]
    return torch.stack(
        [
            *parts,
            torch.maximum(on, on.flip(1)),
            on.amax(1, keepdim=True) + on,
            on.max(2, True)[0] + on,
        ],
        1,
    )


UNARY = [
    F.gelu,
    F.silu,
    F.mish,
    F.elu,
    F.selu,
    F.celu,
    F.softplus,
    F.logsigmoid,
    F.hardsigmoid,
    F.softsign,
    F.tanhshrink,
]
UNARY += [
    F.softshrink,
    F.hardshrink,
    torch.expm1,
    torch.sinh,
    torch.cosh,
    torch.erfc,
    torch.exp2,
    torch.frac,
    torch.ceil,
]
POSITIVE = [
    torch.log1p,
    torch.log2,
    torch.log10,
    torch.rsqrt,
    torch.reciprocal,
    lambda x: 2**x,
    lambda x: x**1.5,
]

ON_SEQUENCES = {
    "unary": lambda x: [f(x) for f in UNARY] + [f(x.abs() + 0.1) for f in POSITIVE],
    "small": lambda x: [
        torch.expm1(x * 1e-5) * 1e5,
        torch.log1p(x * 1e-5) * 1e5,
        F.softplus(x, 2, 1),
        x.round(decimals=1),
    ],
    "kinks": kinks,
    "integers": integers,
    "written": lambda x: written(x[:, :5]),
    "constant": lambda x: written_into_a_constant(x[:, :5]),
    "masked": masked,
    "views": lambda x: [
        x[:, -2:],
        x[:, 1::2],
        x.roll(2, 1),
        x.repeat(1, 2, 2),
        *x.chunk(4, 2),
        x.unfold(2, 3, 2),
        x.unfold(2, 2, 2),
    ],
    "more views": lambda x: [
        x[:, :3, :4].diagonal(1, 1, 2),
        x.tril(),
        x.triu(1),
        x.repeat_interleave(2, 2),
        x.clone().unsqueeze_(1),
        x.mT,
    ],
    "padding": lambda x: [
        F.pad(x, (2, -1, 1, 0), value=3),
        *(F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")),
    ],
    "reductions": lambda x: [
        x.var(1),
        x.std(2),
        *torch.var_mean(x, 2),
        x.logsumexp(1),
        x.min(1)[0],
        x.cumsum(1),
        x.mean((1, 2)),
    ],
    "norms": lambda x: [
        x.norm(dim=2),
        x.norm(1, 2),
        x.norm(3, 1),
        F.normalize(x * (x > 0).all(2, True), dim=2),
        F.cosine_similarity(x, x.flip(2), 2),
    ],
    "sorting": lambda x: [
        *x.topk(2),
        *x.sort(1, True),
        x.argsort(2),
        x.argmin(1),
        x.topk(2, 1, False)[0],
    ],
    "indexing": lambda x: [
        x[torch.arange(len(x)), x[..., 0].argmax(1)],
        x[:, [2, -1], [0, 3]],
        x.gather(2, x.argmax(2, True)),
        x[..., [1, 1]],
    ],
    "scatter": lambda x: [
        x.scatter(2, x.argmax(2, True), 0.0),
        x.scatter_add(2, x[..., :3].abs().long(), x[..., 3:]),
        F.one_hot(x.argmax(2), 6) * x,
    ],
    "products": lambda x: [
        x @ x.mT,
        torch.einsum("bti,btj->bij", x, x),
        x @ torch.arange(6.0),
        x / x.shape[1] ** 0.5,
        F.glu(x),
    ],
    "random": lambda x: [
        F.dropout(x, 0.3),
        F.dropout1d(x),
        F.alpha_dropout(x, 0.2, True),
        x * torch.rand_like(x),
        x + torch.randn(6),
        F.gumbel_softmax(x, hard=True),
    ],
    "more random": lambda x: [
        x * torch.empty(len(x), 1, 1).bernoulli_(0.7),
        x * torch.randint(2, 5, (6,)),
        x[..., torch.randperm(6)],
        torch.distributions.Normal(x, 1).rsample(),
    ],
    "attention": lambda x: [
        F.scaled_dot_product_attention(x, x, x, is_causal=True, dropout_p=0.2),
        F.scaled_dot_product_attention(x, x, x, (x[..., :1] > 0).expand(-1, -1, x.shape[1])),
        F.scaled_dot_product_attention(
            x.unflatten(2, (6, 1)).transpose(1, 2),
            *[x.unflatten(2, (6, 1)).transpose(1, 2)[:, :2]] * 2,
            enable_gqa=True,
        ),
    ],
    "losses": lambda x: [
        F.cross_entropy(
            x.mT,
            x.argmin(2),
            torch.arange(6.0),
            reduction="none",
            label_smoothing=0.1,
            ignore_index=2,
        ),
        F.nll_loss(x.mT, x.argmin(2), reduction="none"),
        F.binary_cross_entropy(x.sigmoid(), (x.flip(2) > 0).float(), reduction="none"),
        F.binary_cross_entropy_with_logits(
            x, x.flip(2).sigmoid(), reduction="none", pos_weight=torch.arange(6.0)
        ),
        F.kl_div(x.log_softmax(2), x.flip(2).softmax(2), reduction="none"),
        *(
            f(x, x.flip(2), reduction="none")
            for f in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
        ),
    ],
}

ON_IMAGES = {
    "max pooling": lambda x: [
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, 2, ceil_mode=True),
        F.adaptive_max_pool2d(x, (1, 4)),
        F.max_pool1d(x[:, 0], 2),
        F.max_pool3d(x[:, None], 2),
    ],
    "average pooling": lambda x: [
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.avg_pool2d(x, 3, 3, 1, ceil_mode=True),
        F.avg_pool2d(x, 2, 2, 0, True, False),
        *(F.adaptive_avg_pool2d(x, size) for size in (1, (3, 4), (7, 3))),
        F.adaptive_avg_pool1d(x[:, 0], 2),
    ],
    "resizing": lambda x: [
        *(
            F.interpolate(x, (10, 5), mode=mode)
            for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
        ),
        *(F.interpolate(x, scale_factor=it) for it in (2, 1.7)),
        F.interpolate(x, scale_factor=1.7, mode="bilinear", align_corners=True),
        F.interpolate(x, (3, 4), mode="bilinear", antialias=True),
    ],
    "rearranging": lambda x: [
        F.pixel_shuffle(x, 2),
        F.unfold(x, 3, padding=1, stride=2),
        F.channel_shuffle(x, 2),
        F.pad(x, (1, 1, 2, 0), "reflect"),
    ],
}

LAYERS = {
    "convolutions": lambda: (
        nn.Sequential(
            nn.Conv2d(4, 4, 3, padding="same", groups=2),
            nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
            nn.Flatten(2),
            nn.Conv1d(2, 2, 3, 2),
        ),
        (4, 7, 9),
    ),
    "norms": lambda: (
        nn.Sequential(
            nn.GroupNorm(2, 4),
            nn.PReLU(4),
            nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
            nn.Tanh(),
            nn.BatchNorm2d(4),
            nn.LayerNorm((7, 9)),
            nn.RMSNorm(9),
        ),
        (4, 7, 9),
    ),
    "transformer": lambda: (nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), (7, 6)),
    "recurrent": lambda: (
        nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True, dropout=0.2),
        (3, 6),
    ),
    "weight norms": lambda: (
        nn.Sequential(
            nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
            nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)),
        ),
        (6,),
    ),
}


class Scaled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.scale, self.function = nn.Parameter(torch.rand(1) + 0.5), function

    def forward(self, x):
        return self.function(x * self.scale + self.shift[: x.shape[-1]])


class Operations(Case):
    def check(self, table, shape):
        for name, function in table.items():
            with self.subTest(name):
                model = Scaled(function)
                model.shift = nn.Parameter(torch.randn(9))
                self.assertTrue(
                    (trainer.capture(model, torch.randn(8, *shape), "net") / "graph.json").exists()
                )

    def test_on_sequences(self):
        self.check(ON_SEQUENCES, (7, 6))

    def test_on_images(self):
        self.check(ON_IMAGES, (4, 7, 9))

    def test_layers(self):
        for name, make in LAYERS.items():
            with self.subTest(name):
                layer, shape = make()
                model = layer if name != "recurrent" else Between(layer)
                self.assertTrue(
                    (trainer.capture(model, torch.randn(8, *shape), "net") / "graph.json").exists()
                )


class Between(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]
