import unittest

from plugin import SquaredHinge
from trainer_sdk import NO_CLASS, Batch, LossValue, Tensor, testing


def compute(scores: list[float], target: int) -> LossValue:
    loss = SquaredHinge(margin=1.0)
    loss.open(testing.classification_data([4], classes=3))
    batch = Batch(1, {"output": Tensor.float32([scores]), "target": Tensor.int64([target])})
    return loss.compute(batch, want_gradients=True)


class SquaredHingeTest(unittest.TestCase):
    def test_only_classes_within_the_margin_add_loss(self) -> None:
        value = compute([2.0, 1.5, -3.0], target=0)
        self.assertEqual(value.totals, {"loss": 0.25, "count": 1})
        self.assertEqual(value.gradients[0].tensor.tolist(), [[-1.0, 1.0, 0.0]])

    def test_a_sample_with_no_class_does_not_count(self) -> None:
        value = compute([2.0, 1.5, -3.0], target=NO_CLASS)
        self.assertEqual(value.totals, {"loss": 0.0, "count": 0})
        self.assertEqual(value.gradients[0].tensor.tolist(), [[0.0, 0.0, 0.0]])
