"""Operations need the host's shape rules, so `trainer plugin check` is what tests `build`."""

import unittest

from plugin import Perceptron
from trainer_sdk import ConfigError, testing


class PerceptronTest(unittest.TestCase):
    def test_the_classes_come_from_the_data(self) -> None:
        model = Perceptron()
        model.open(testing.classification_data([16], classes=4))
        self.assertEqual(model.classes, 4)

    def test_an_empty_layer_is_refused(self) -> None:
        with self.assertRaises(ConfigError) as caught:
            Perceptron(width=0).open(testing.classification_data([16], classes=4))
        self.assertEqual(caught.exception.key, "width")
