"""One rank under torchrun. It takes a step of a config's twin, and prints the time of its end."""

import sys
import time
from pathlib import Path

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from train_twin import Training


def main() -> None:
    distributed.init_process_group("gloo")
    training = Training(Path(sys.argv[1]))
    training.model = DistributedDataParallel(training.model)
    batch = torch.randperm(len(training.inputs))[: training.batch]
    training.backward(batch[distributed.get_rank() :: distributed.get_world_size()])
    training.optimizer.step()
    if distributed.get_rank() == 0:
        print(time.time(), flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
