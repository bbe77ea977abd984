"""What the `spy` plugin kept of an evaluation."""

import json

import torch


def read_fields(run):
    return {
        field["name"]: field for field in json.loads((run / "kept/spy/fields.json").read_text())
    }


def read_batches(run, train):
    """Each batch as its micro-batches, cut as trainer cuts them."""
    samples = list(map(json.loads, (run / "kept/spy/samples.jsonl").read_text().splitlines()))

    def stacked(places):
        rows = [samples[place] for place in places]
        return {
            name: torch.tensor([row[name]["values"] for row in rows]).reshape(
                len(rows), *first["shape"]
            )
            for name, first in rows[0].items()
        }

    batches = torch.arange(len(samples)).split(train["batch"])
    return [
        [stacked(part) for part in batch.tensor_split(-(-len(batch) // train["micro_batch"]))]
        for batch in batches
    ]
