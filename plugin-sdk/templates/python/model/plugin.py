"""A classifier with one hidden layer."""

from dataclasses import dataclass
from typing import Annotated

from trainer_sdk import ConfigError, Description, Graph, Model, nn


@dataclass
class Perceptron(Model):
    width: Annotated[int, "Units in the hidden layer."] = 32

    def open(self, data: Description) -> None:
        if self.width < 1:
            raise ConfigError("width", "it must be at least 1")
        self.classes = len(data.field("target").classes)
        if not self.classes:
            raise ValueError("this model needs a `target` with classes")

    def build(self, graph: Graph) -> None:
        x = graph.input("input").float().flatten()
        x = nn.linear(x, "hidden", self.width).relu()
        graph.output("output", nn.linear(x, "head", self.classes))
