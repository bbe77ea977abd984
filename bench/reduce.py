"""Times trainer's all-reduce on the CPU beside PyTorch's Gloo, in turn."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

SIZES = {"4 KB": 4_000, "100 KB": 100_000, "1 MB": 10**6, "10 MB": 10**7, "100 MB": 10**8}
ROUNDS = 5


class Ranks:
    """Processes that each answer a line with a line."""

    def __init__(self, processes: list["subprocess.Popen[str]"]) -> None:
        self.processes = processes

    def tell(self, message: object) -> None:
        for process in self.processes:
            print(json.dumps(message), file=process.stdin, flush=True)

    def hear(self) -> list[str]:
        return [process.stdout.readline() for process in self.processes if process.stdout]

    def introduce(self) -> None:
        """Tells each what all have said."""
        self.tell([json.loads(line) for line in self.hear()])

    def seconds(self, floats: int, repeats: int) -> float:
        """The median time of an all-reduce, on the slowest rank."""
        self.tell([floats, repeats])
        self.introduce()
        return max(float(line) for line in self.hear())


@contextmanager
def started(commands: list[list[str]]) -> Iterator[Ranks]:
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    pipe = subprocess.PIPE
    with ExitStack() as stack:
        opened = (
            subprocess.Popen(it, stdin=pipe, stdout=pipe, text=True, env=environment)
            for it in commands
        )
        ranks = Ranks([stack.enter_context(process) for process in opened])
        ranks.introduce()
        yield ranks


def serve_gloo(rank: int, ranks: int, store: str) -> None:
    """Speaks as host/collective/examples/reduce.rs does."""
    import torch
    from torch import distributed

    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    print("null", flush=True)
    input()
    for order in sys.stdin:
        floats, repeats = json.loads(order)
        print("null", flush=True)
        input()
        sums, times = torch.empty(floats), []
        for _ in range(repeats):
            sums.fill_(1.0)
            distributed.barrier()
            start = time.perf_counter()
            distributed.all_reduce(sums)
            times.append(time.perf_counter() - start)
            assert sums[-1] == ranks
        print(statistics.median(times), flush=True)
    distributed.destroy_process_group()


def compare(program: Path, ranks: int) -> None:
    def each(*words: object) -> list[list[str]]:
        return [[str(word).format(rank=rank) for word in words] for rank in range(ranks)]

    with (
        tempfile.TemporaryDirectory() as folder,
        started(
            each(sys.executable, __file__, "--ranks", ranks, "--gloo", "{rank}", f"{folder}/store")
        ) as gloo,
        started(each(program, "{rank}", ranks, "memory")) as memory,
        started(each(program, "{rank}", ranks, "tcp")) as tcp,
    ):
        print("| Size | Gloo | Shared memory | As fast | Encrypted TCP | As fast |")
        print("|---|---|---|---|---|---|")
        for name, size in SIZES.items():
            repeats = max(5, min(200, 10**8 // size))
            rounds = [
                [it.seconds(size // 4, repeats) for it in (gloo, memory, tcp)]
                for _ in range(ROUNDS)
            ]
            cells = [name]
            for side in range(3):
                cells.append(f"{1e3 * statistics.median(times[side] for times in rounds):.3g} ms")
                ratios = sorted(times[0] / times[side] for times in rounds)
                spread = f"{ratios[0]:.1f} to {ratios[-1]:.1f}"
                cells += [f"{statistics.median(ratios):.1f}\N{MULTIPLICATION SIGN} ({spread})"] * (
                    side > 0
                )
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, help="the example `reduce` of trainer-collective")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--gloo", nargs=2, metavar=("RANK", "STORE"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.gloo:
        serve_gloo(int(args.gloo[0]), args.ranks, args.gloo[1])
    else:
        compare(args.program, args.ranks)


if __name__ == "__main__":
    main()
