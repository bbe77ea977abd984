"""How a step treats its micro-batches."""

import torch


def over_micro_batches(model, parts, run):
    """Gives the loss of a batch. `run(call, part)` gives a part's total, count and samples.

    Batch norm sees one micro-batch at a time; its statistics are averaged by sample count.
    """
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    after = dict.fromkeys(before, 0.0)
    # The others stay as they are, since a double does not hold every int64.
    changed = set()
    total, count, samples = 0.0, 0.0, 0
    for part in parts:
        buffers = {name: buffer.clone() for name, buffer in before.items()}

        def call(*inputs, buffers=buffers):
            return torch.func.functional_call(model, buffers, inputs)

        part_total, part_count, part_samples = run(call, part)
        total, count, samples = total + part_total, count + part_count, samples + part_samples
        for name, buffer in buffers.items():
            after[name] += buffer.double() * part_samples
            if not buffer.equal(before[name]):
                changed.add(name)
    for name, buffer in model.named_buffers():
        if name in changed:
            buffer.copy_(after[name] / samples)
    return total / count
