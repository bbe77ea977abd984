"""PyTorch twins of the `mlp` and `cnn` plugins, whose `load_state_dict` takes a run's weights."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional


def _linears(sizes: Sequence[int]) -> nn.ModuleList:
    return nn.ModuleList(nn.Linear(before, after) for before, after in pairwise(sizes))


class Mlp(nn.Module):
    """Each hidden layer is linear, batch norm if asked for, ReLU, dropout."""

    def __init__(
        self,
        features: int,
        classes: int,
        hidden: Sequence[int],
        dropout: float = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.layers = _linears([features, *hidden, classes])
        self.norms = nn.ModuleList(nn.BatchNorm1d(size) for size in hidden if batch_norm)
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        *hidden, last = self.layers
        for index, layer in enumerate(hidden):
            x = self.norms[index](layer(x)) if self.norms else layer(x)
            x = functional.dropout(x.relu(), self.dropout, self.training)
        logits: Tensor = last(x)
        return logits


class Cnn(nn.Module):
    """Blocks of convolution, batch norm if asked for, max-pool and ReLU; then dense layers."""

    def __init__(
        self,
        image: Sequence[int],
        classes: int,
        channels: Sequence[int],
        kernel: int,
        hidden: Sequence[int],
        dropout: float = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        depth, height, width = image
        padding = kernel // 2
        self.convs = nn.ModuleList()
        for filters in channels:
            self.convs.append(nn.Conv2d(depth, filters, kernel, padding=padding))
            depth = filters
            height, width = ((side + 2 * padding - kernel + 1) // 2 for side in (height, width))
        self.norms = nn.ModuleList(nn.BatchNorm2d(size) for size in channels if batch_norm)
        self.layers = _linears([depth * height * width, *hidden, classes])
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        for index, conv in enumerate(self.convs):
            x = self.norms[index](conv(x)) if self.norms else conv(x)
            x = functional.max_pool2d(x, 2).relu()
        x = x.flatten(1)
        *hidden, last = self.layers
        for layer in hidden:
            x = functional.dropout(layer(x).relu(), self.dropout, self.training)
        logits: Tensor = last(x)
        return logits
