import statistics
import unittest

from plugin import Noise
from trainer_sdk import ConfigError, Key, Sample, Tensor, testing


def noise(key: Key) -> list[float]:
    transform = Noise(deviation=0.5)
    transform.open(testing.classification_data([1000], classes=2))
    sample = transform.map_sample(Sample({"input": Tensor.float32([0] * 1000)}), key)
    return list(sample["input"].values)


class NoiseTest(unittest.TestCase):
    def test_the_noise_has_the_deviation(self) -> None:
        self.assertAlmostEqual(statistics.stdev(noise(Key(1))), 0.5, delta=0.05)

    def test_the_key_decides_the_noise(self) -> None:
        self.assertEqual(noise(Key(1)), noise(Key(1)))
        self.assertNotEqual(noise(Key(1)), noise(Key(2)))

    def test_a_negative_deviation_is_refused(self) -> None:
        with self.assertRaises(ConfigError) as caught:
            Noise(deviation=-1).open(testing.classification_data([4], classes=2))
        self.assertEqual(caught.exception.key, "deviation")
