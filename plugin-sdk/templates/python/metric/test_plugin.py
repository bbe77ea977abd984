import unittest

from plugin import Coverage
from trainer_sdk import Batch, Tensor, testing


def figures(threshold: float) -> dict[str, float]:
    metric = Coverage(threshold=threshold)
    metric.open(testing.classification_data([4], classes=2))
    output = Tensor.float32([[3, 0], [0, 3], [0.1, 0], [0, 0.1]])
    batch = Batch(4, {"output": output, "target": Tensor.int64([0, 0, 0, 1])})
    return testing.figures(metric, batch)


class CoverageTest(unittest.TestCase):
    def test_accuracy_counts_only_confident_samples(self) -> None:
        self.assertEqual(figures(0.9), {"coverage": 0.5, "covered_accuracy": 0.5})

    def test_none_may_be_covered(self) -> None:
        self.assertEqual(figures(0.99), {"coverage": 0.0, "covered_accuracy": 0.0})
