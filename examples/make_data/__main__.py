"""Makes an example's data, in examples/data/NAME. The same arguments give the same files."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

from . import docstrings, fashion_mnist, lines, scenes, tables, textures, videos, words

COUNTS = {
    "ocr": 8000,
    "detect": 3000,
    "faster-rcnn": 1200,
    "finetune": 1000,
    "gpt": 0,
    "topics": 800,
    "chat": 256,
    "tables": 0,
    "speech-commands": 800,
    "video-actions": 1000,
    "byol-segformer": 4096,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./x data", description=__doc__)
    parser.add_argument("name", choices=COUNTS)
    parser.add_argument("--out", type=Path, help="another folder to write to")
    parser.add_argument("--count", type=int, help="samples to train on; more are held out")
    parser.add_argument(
        "--idx",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="finetune: the folder of Fashion-MNIST's gzipped IDX files",
    )
    args = parser.parse_args()
    out = args.out or Path(__file__).parent.parent / "data" / args.name
    count = args.count or COUNTS[args.name]
    out.mkdir(parents=True, exist_ok=True)
    match args.name:
        case "ocr":
            lines.write(out, {"train": count, "eval": count // 8})
        case "detect" | "faster-rcnn":
            scenes.write(out, {"train": count, "eval": count // 6})
        case "finetune":
            fashion_mnist.write(out, args.idx, {"train": count, "eval": count})
        case "topics":
            docstrings.write_topics(out, count)
        case "chat":
            docstrings.write_chats(out, count)
        case "tables":
            tables.write(out)
        case "speech-commands":
            words.write(out, {"train": count, "eval": count // 4})
        case "video-actions":
            videos.write(out, count, count // 5)
        case "byol-segformer":
            textures.write(out, {"unlabelled": count, "train": count // 16, "eval": count // 8})
        case "gpt":
            # The reference that Python's `help` shows is the one long text that every Python has.
            (out / "text.txt").write_text("\n".join(topics.values()), encoding="utf-8")
    print(out)


if __name__ == "__main__":
    main()
