import unittest

from plugin import Stretch
from trainer_sdk import Epoch, Key, testing


def order(share: float, key: Key) -> list[int]:
    sampler, data = Stretch(share=share), testing.classification_data([4], classes=2)
    sampler.open(data)
    return testing.epoch_order(sampler, Epoch(0, data.length, batch=8, key=key))


class StretchTest(unittest.TestCase):
    def test_the_whole_set_comes_once(self) -> None:
        self.assertEqual(sorted(order(1.0, Key(1))), list(range(100)))

    def test_a_share_comes_in_order(self) -> None:
        indices = order(0.25, Key(1))
        self.assertEqual(indices, [(indices[0] + step) % 100 for step in range(25)])

    def test_the_key_decides_the_start(self) -> None:
        self.assertNotEqual(order(0.25, Key(1)), order(0.25, Key(2)))
