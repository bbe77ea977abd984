"""Adds normal noise to `input`."""

from dataclasses import dataclass
from typing import Annotated

from trainer_sdk import ConfigError, Description, Key, Sample, Tensor, Transform


@dataclass
class Noise(Transform):
    deviation: Annotated[float, "The noise's standard deviation."] = 0.1

    def open(self, data: Description) -> None:
        if self.deviation < 0:
            raise ConfigError("deviation", "it cannot be negative")
        data.field("input").dtype = "float32"

    def map_sample(self, sample: Sample, key: Key) -> Sample:
        random, clean = key.stream(), sample["input"]
        noisy = [value + self.deviation * random.normal() for value in clean.values]
        sample["input"] = Tensor.float32(noisy, clean.shape)
        return sample
