"""boards.py FOLDER: prints as JSON what TensorBoard reads from the event files there."""

import io
import json
import sys

from PIL import Image
from tensorboard.backend.event_processing import event_accumulator
from tensorboard.plugins.hparams import metadata


def histogram(event) -> dict[str, float]:
    value = event.histogram_value
    assert sum(value.bucket) == value.num, "the buckets do not hold every value"
    assert sorted(value.bucket_limit) == value.bucket_limit, "the buckets are out of order"
    figures = {"count": int(value.num), "min": value.min, "max": value.max, "sum": value.sum}
    return {"step": event.step, **figures}


def image(event) -> dict[str, int]:
    picture = Image.open(io.BytesIO(event.encoded_image_string), formats=["PNG"])
    picture.load()
    assert picture.size == (event.width, event.height), "the PNG has another size than is stated"
    return {"step": event.step, "width": picture.width, "height": picture.height}


def hyperparameters(board: event_accumulator.EventAccumulator) -> dict[str, object]:
    try:
        content = board.PluginTagToContent(metadata.PLUGIN_NAME)[metadata.SESSION_START_INFO_TAG]
    except KeyError:
        return {}
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    return {key: getattr(values[key], values[key].WhichOneof("kind")) for key in sorted(values)}


def main(folder: str) -> None:
    board = event_accumulator.EventAccumulator(
        folder, size_guidance=event_accumulator.STORE_EVERYTHING_SIZE_GUIDANCE
    ).Reload()
    tags = board.Tags()
    found = {
        "scalars": {
            tag: [[it.step, it.value] for it in board.Scalars(tag)] for tag in tags["scalars"]
        },
        "histograms": {
            tag: [histogram(it) for it in board.Histograms(tag)] for tag in tags["histograms"]
        },
        "images": {tag: [image(it) for it in board.Images(tag)] for tag in tags["images"]},
        "hyperparameters": hyperparameters(board),
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
