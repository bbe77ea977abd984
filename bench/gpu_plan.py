"""Counts what one bf16 step of ResNet-50 and of GPT-2 would ask of a GPU. It needs none."""

import argparse
import json
import subprocess
from pathlib import Path

from compare import HERE

MODELS = ["resnet50", "gpt2"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./x bench gpu-plan", description=__doc__)
    parser.add_argument("--trainer", type=Path, required=True, help="the binary to ask")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args()

    def count(model: str, *flags: str) -> str:
        command = [args.trainer, "gpu-plan", f"--config={HERE / model}.toml", *flags]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    if args.json:
        print(json.dumps({model: json.loads(count(model, "--json")) for model in MODELS}, indent=2))
    else:
        print("\n".join(f"{model}\n{count(model)}" for model in MODELS), end="")


if __name__ == "__main__":
    main()
