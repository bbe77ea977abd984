"""Texts and chats, from the docstrings of Python's standard library."""

import ast
import csv
import json
import random
import sysconfig
from pathlib import Path
from typing import NamedTuple

TOPICS = {
    "network": "ftplib http imaplib ipaddress poplib smtplib socket socketserver ssl urllib",
    "files": "bz2 fileinput glob gzip lzma pathlib posixpath shutil tarfile tempfile zipfile",
    "numbers": "_pydecimal fractions numbers random statistics",
    "windows": "tkinter turtle",
    "concurrency": "asyncio concurrent multiprocessing queue sched threading",
    "mail": "email mailbox mimetypes",
}
# Of each topic, so that none outweighs the others.
MOST = 200


class Function(NamedTuple):
    summary: str
    topic: str
    module: str
    name: str


def functions(topic: str) -> list[Function]:
    library, found = Path(sysconfig.get_path("stdlib")), {}
    for module in TOPICS[topic].split():
        for path in sorted([*library.glob(f"{module}.py"), *library.glob(f"{module}/*.py")]):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                    summary = " ".join(text.split("\n\n")[0].split())
                    # By summary, so that no text is in both sets.
                    found[summary] = Function(summary, topic, module.strip("_"), node.name)
    chosen = [it for it in found.values() if 4 <= len(it.summary.split()) <= 25]
    return random.Random(0).sample(chosen, min(MOST, len(chosen)))


def split(count: int) -> dict[str, list[Function]]:
    every = [it for topic in TOPICS for it in functions(topic)]
    random.Random(0).shuffle(every)
    held_out = min(count // 4, len(every) // 5)
    return {"eval": every[:held_out], "train": every[held_out : held_out + count]}


def write_topics(out: Path, count: int) -> None:
    for part, chosen in split(count).items():
        with (out / f"{part}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "topic"), *(it[:2] for it in chosen)])


def write_chats(out: Path, count: int) -> None:
    def chat(it: Function) -> str:
        question = {"role": "user", "content": f"Which function is this? {it.summary}"}
        answer = {"role": "assistant", "content": f"That is `{it.name}`, in `{it.module}`."}
        return json.dumps({"messages": [question, answer]}) + "\n"

    for part, chosen in split(count).items():
        (out / f"{part}.jsonl").write_text("".join(map(chat, chosen)))
