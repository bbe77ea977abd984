"""The standard models and their losses, from PyTorch's, torchvision's and transformers' parts."""

import copy
import itertools

import torch
import torchvision
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn
from torchvision import ops


class Twin:
    def load(self, state):
        self.network.load_state_dict(state, strict=True)

    def after_step(self):
        pass

    def figures(self, parts):
        return {}


class Stages(nn.Module):
    def __init__(self, inputs, channels, strides):
        super().__init__()
        sizes = zip([inputs, *channels], channels, strides, strict=False)
        self.convs = nn.ModuleList(
            nn.Conv2d(a, b, 3, stride, 1, bias=False) for a, b, stride in sizes
        )
        self.norms = nn.ModuleList(map(nn.BatchNorm2d, channels))

    def stage(self, nth, x):
        return self.norms[nth](self.convs[nth](x)).relu()

    def forward(self, x):
        for nth in range(len(self.convs)):
            x = self.stage(nth, x)
        return x


class CrnnNetwork(Stages):
    def __init__(self, table, characters):
        channels, hidden = table["channels"], table["hidden"]
        super().__init__(1, channels, itertools.repeat(1))
        features = channels[-1] * 32 >> len(channels)
        self.lstm = nn.LSTM(features, hidden, table["layers"], batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * hidden, characters + 1)

    def forward(self, x, widths):
        for nth in range(len(self.convs)):
            narrowing = 2 if nth < 2 else 1
            x, widths = (
                functional.max_pool2d(self.stage(nth, x), (2, narrowing)),
                widths // narrowing,
            )
            x = x * (torch.arange(x.shape[3]) < widths[:, None])[:, None, None]
        packed = rnn.pack_padded_sequence(x.permute(0, 3, 1, 2).flatten(2), widths, True, False)
        return self.head(rnn.pad_packed_sequence(self.lstm(packed)[0], True)[0]), widths


def edit_distance(one, other):
    row = list(range(len(other) + 1))
    for item in one:
        above, row = row, [row[0] + 1]
        for at, wanted in enumerate(other):
            row.append(min(above[at] + (item != wanted), above[at + 1] + 1, row[-1] + 1))
    return row[-1]


class Crnn(Twin):
    def __init__(self, table, fields):
        self.blank = len(fields["target"]["classes"])
        self.network = CrnnNetwork(table, self.blank)

    def loss(self, call, part):
        scores, frames = call(part["input"], part["input.lengths"][:, 2])
        chances, lengths = scores.log_softmax(2).transpose(0, 1), part["target.lengths"][:, 0]
        loss = functional.ctc_loss(chances, part["target"].clamp(0), frames, lengths, self.blank)
        return loss * len(frames), len(frames), len(frames)

    def figures(self, parts):
        distances = []
        for part in parts:
            scores, frames = self.network(part["input"], part["input.lengths"][:, 2])
            for row, length, target in zip(scores, frames, part["target"], strict=True):
                path = row[:length].argmax(1).unique_consecutive()
                distances.append(
                    edit_distance(path[path != self.blank].tolist(), target[target >= 0].tolist())
                )
        return {
            "edit_distance": sum(distances) / len(distances),
            "exact_match": distances.count(0) / len(distances),
        }


class ByolNetwork(nn.Module):
    def __init__(self, table):
        super().__init__()

        def head(inputs, hidden=table["hidden"]):
            return nn.Sequential(
                nn.Linear(inputs, hidden),
                nn.BatchNorm1d(hidden),
                nn.ReLU(),
                nn.Linear(hidden, table["projection"]),
            )

        self.encoder = Stages(1, table["channels"], itertools.repeat(2))
        self.projector, self.predictor = head(table["channels"][-1]), head(table["projection"])
        online = nn.ModuleDict({"encoder": self.encoder, "projector": self.projector})
        self.target = copy.deepcopy(online).requires_grad_(False)

    def forward(self, views):
        prediction = self.predictor(self.projector(self.encoder(views).mean((2, 3))))
        return prediction, self.target.projector(self.target.encoder(views).mean((2, 3)))


class Byol(Twin):
    def __init__(self, table, fields):
        self.network, self.decay = ByolNetwork(table), table["decay"]

    def loss(self, call, part):
        prediction, projection = call(torch.cat([part["input"], part["view"]]))
        size = len(part["input"])
        return (
            (2 - 2 * functional.cosine_similarity(prediction, projection.roll(size, 0))).sum(),
            2 * size,
            size,
        )

    @torch.no_grad()
    def after_step(self):
        for name, parameter in self.network.target.named_parameters():
            parameter.lerp_(self.network.get_parameter(name), 1 - self.decay)


class ResNet(Twin):
    def __init__(self, table, fields):
        self.network = torchvision.models.get_model(
            f"resnet{table['depth']}", num_classes=len(fields["target"]["classes"])
        )

    def loss(self, call, part):
        size = len(part["target"])
        return (
            functional.cross_entropy(call(part["input"]), part["target"], reduction="sum"),
            size,
            size,
        )


class Gpt(Twin):
    def __init__(self, table, fields):
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"n_layer": table["layers"], "n_head": table["heads"], "n_embd": table["width"]}
        no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        self.network = GPT2LMHeadModel(
            GPT2Config(
                vocab_size=256, n_positions=fields["input"]["shape"][0], **sizes, **no_dropout
            )
        )

    def load(self, state):
        super().load({**state, "lm_head.weight": state["transformer.wte.weight"]})

    def loss(self, call, part):
        scores, target = call(part["input"]).logits.transpose(1, 2), part["target"]
        return (
            functional.cross_entropy(scores, target, reduction="sum"),
            target.numel(),
            len(target),
        )


class DetectorNetwork(Stages):
    def __init__(self, table, classes):
        channels, blocks = table["channels"], table["blocks"]
        super().__init__(3, channels + channels[-1:] * blocks, [2] * len(channels) + [1] * blocks)
        self.boxes, self.classes = (
            nn.Conv2d(channels[-1], 4, 1),
            nn.Conv2d(channels[-1], classes, 1),
        )
        self.stages, self.stride = len(channels), 2 ** len(channels)

    def forward(self, x):
        for nth in range(len(self.convs)):
            x = self.stage(nth, x) + (x if nth >= self.stages else 0)
        points = torch.cartesian_prod(*map(torch.arange, x.shape[2:])).flip(1) * self.stride
        shifts, growths = self.boxes(x).flatten(2).transpose(1, 2).chunk(2, 2)
        centres, halves = points + self.stride * shifts, self.stride * growths.exp()
        return (
            self.classes(x).flatten(2).transpose(1, 2),
            torch.cat([centres - halves, centres + halves], 2),
            points,
        )


class Detector(Twin):
    def __init__(self, table, fields):
        self.network = DetectorNetwork(table, len(fields["labels"]["classes"]))

    def owners(self, boxes, points):
        """The points that have an object, and which."""
        offsets = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2 - points
        inside = ((boxes[:, None, :2] < points) & (points < boxes[:, None, 2:])).all(2)
        claims = (inside & (offsets.abs() < 1.5 * self.network.stride).all(2)).float()
        claims[range(len(boxes)), offsets.square().sum(2).argmin(1)] = 2
        claimed = claims.any(0)
        merits = (
            claims.double() * 1e6
            - ops.box_area(boxes)[:, None]
            + 1e-6 * torch.arange(len(boxes))[:, None]
        )
        return claimed, merits[:, claimed].argmax(0) if len(boxes) else []

    def loss(self, call, part):
        (scores, guesses, points), total, matches = call(part["input"]), 0, 0
        for nth, labels in enumerate(part["labels"].long()):
            boxes, wanted = part["boxes"][nth][labels >= 0], torch.zeros_like(scores[nth])
            claimed, owners = self.owners(boxes, points)
            wanted[claimed, labels[owners]] = 1
            total += ops.sigmoid_focal_loss(scores[nth], wanted, reduction="sum")
            total += 2 * ops.generalized_box_iou_loss(guesses[nth][claimed], boxes[owners], "sum")
            matches += max(len(owners), 1)
        return total, matches, len(scores)


def build(table, fields):
    kinds = {"crnn": Crnn, "byol": Byol, "resnet": ResNet, "gpt": Gpt, "detector": Detector}
    return kinds[table["plugin"]](table, fields)
