"""Brier score: the squared distance from the predicted probabilities to the truth."""

from trainer_sdk import NO_CLASS, Description, Graph, GraphLoss, Tensor


class Brier(GraphLoss):
    def open(self, data: Description) -> None:
        self.classes = Tensor.int64(range(len(data.field("target").classes)))
        if not self.classes.values:
            raise ValueError("this loss needs a `target` with classes")

    def build(self, graph: Graph) -> None:
        target = graph.input("target")
        counted = (target != NO_CLASS).float()
        one_hot = (target.unsqueeze(-1) == graph.constant(self.classes)).float()
        miss = graph.input("output").softmax(-1) - one_hot
        graph.output("loss", ((miss * miss).sum(-1) * counted).sum())
        graph.output("count", counted.sum())
