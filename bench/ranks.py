"""Two ranks of one thread against one, on the same config."""

from compare import CORES, Bench, heading, layout, rate, ratios, row, spread
from ours import on_cores, trainer_side
from training import WORKLOADS, config_of

# These batches are one micro-batch by default, which would leave the second rank idle.
MICRO_BATCHES = {"resnet18": 16, "gpt": 8, "vit": 8}
NAMES = ["mlp", "cnn", *MICRO_BATCHES]
# A lone rank's loader and supervisor have the second core to themselves, which matters here.
ALSO_ON_ONE_CORE = "mlp"


def compare_ranks(bench: Bench) -> None:
    if CORES < 2:
        print("\nSKIPPED, for lack of a second core: two ranks against one")
        return
    heading("Workload", "One rank of one thread, samples/s", "Two", "Ratio (spread)")
    for name in NAMES:
        title = WORKLOADS[name]
        command = bench.command(config_of(name), "--set=loader.threads=1")
        if micro_batch := MICRO_BATCHES.get(name):
            command.append(f"--set=train.micro_batch={micro_batch}")
            title += f", `micro_batch = {micro_batch}`"
        lone = {title: 2}
        if name == ALSO_ON_ONE_CORE:
            lone[f"{title}, the one rank held to one core"] = 1
        setups = [(2, 2), *((cores, 1) for cores in lone.values())]
        two, *ones = bench.take_turns(
            *(
                trainer_side([*on_cores(cores), *command, *layout(ranks, 1)])
                for cores, ranks in setups
            )
        )
        for case, one in zip(lone, ones, strict=True):
            row(case, rate(one), rate(two), spread(ratios(two, one)))
