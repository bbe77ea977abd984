"""Each epoch takes a stretch of the set in order, from a random place, wrapping round."""

import math
from dataclasses import dataclass
from typing import Annotated

from trainer_sdk import ConfigError, Description, Epoch, EpochPlan, Sampler


@dataclass
class Stretch(Sampler):
    share: Annotated[float, "The fraction of the set that an epoch takes."] = 1.0

    def open(self, data: Description) -> None:
        if not 0 < self.share <= 1:
            raise ConfigError("share", f"{self.share} is not in (0, 1]")

    def prepare(self, epoch: Epoch) -> EpochPlan:
        return EpochPlan(math.ceil(self.share * epoch.dataset_length), distinct=True)

    def index(self, epoch: Epoch, position: int) -> int:
        start = epoch.key.stream().below(epoch.dataset_length)
        return (start + position) % epoch.dataset_length
