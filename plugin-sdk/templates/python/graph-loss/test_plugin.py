"""Operations need the host's shape rules, so `trainer plugin check` is what tests `build`."""

import unittest

from plugin import Brier
from trainer_sdk import Description, Field, testing


class BrierTest(unittest.TestCase):
    def test_the_classes_come_from_the_data(self) -> None:
        loss = Brier()
        loss.open(testing.classification_data([16], classes=3))
        self.assertEqual(loss.classes.tolist(), [0, 1, 2])

    def test_a_regression_target_is_refused(self) -> None:
        with self.assertRaisesRegex(ValueError, "with classes"):
            Brier().open(Description(100, [Field("target", "float32")]))
