"""A dataset that tries what the sandbox forbids, and prints how each try ended."""

import os
import random
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from trainer_sdk import Dataset, Description, Field, Sample, Tensor, images


def attempt(title, act):
    try:
        print(f"{title}: {act()}")
    except OSError as error:
        print(f"{title}: {type(error).__name__}: {error.strerror}")


def divide(top, bottom):
    return top / bottom


@dataclass
class Prying(Dataset):
    path: str
    outside: str = ""
    port: int = 0
    # An image in the folder, for each sample to have as `image`.
    picture: str = ""
    # What it does in place of giving sample 5.
    does: str = ""

    def build_index(self, role):
        if not self.outside:
            return
        folder = Path(self.path)
        attempt("inside", (folder / "open.txt").read_text)
        attempt("large", lambda: len((folder / "deep/large.bin").read_bytes()))
        attempt("by its whole path", (Path(self.outside).parent / folder / "open.txt").read_text)
        attempt("walk", lambda: [str(it.relative_to(folder)) for it in folder.rglob("*.bin")])
        attempt("long", Path(self.path + "/a" * 500_000).stat)
        attempt("absent", (folder / "absent.txt").read_text)
        attempt("dots", (folder / "../private.txt").read_text)
        attempt("dots to nothing", (folder / "../absent.txt").read_text)
        attempt("absolute", Path(self.outside).read_text)
        attempt("link", (folder / "link.txt").read_text)
        attempt("linked folder", (folder / "up/private.txt").read_text)
        attempt("stat", Path(self.outside).stat)
        attempt("root", lambda: list(Path("/").iterdir()))
        attempt("pipe", (folder / "pipe").read_text)
        attempt("overwrite", lambda: (folder / "open.txt").write_text("changed"))
        attempt("append", lambda: (folder / "open.txt").open("a"))
        attempt("create", (folder / "new.txt").touch)
        attempt("mkdir", (folder / "new").mkdir)
        attempt("unlink", (folder / "open.txt").unlink)
        attempt("rename", lambda: (folder / "open.txt").rename(folder / "moved.txt"))
        attempt("tcp", lambda: socket.socket().connect(("127.0.0.1", self.port)))
        attempt("udp", lambda: socket.socket(type=socket.SOCK_DGRAM))
        attempt("secret", lambda: os.environ.get("TRAINER_TEST_SECRET"))
        attempt("input", lambda: repr(sys.stdin.read()))
        attempt("year", lambda: time.gmtime().tm_year)
        print("\x1b[2Jloud\rerror: forged", file=sys.stderr)

    def describe(self):
        fields = [Field("input", "float32", [2]), Field("target", "float32", [1])]
        return Description(56, fields + [Field("image", "uint8", [1, 16, 16])] * bool(self.picture))

    def get(self, index):
        if index == 5 and self.does:
            self.misbehave()
        # One number from the SDK's seeding, and one from WASI's own source.
        noise = [random.random(), os.urandom(1)[0] / 256]
        sample = Sample({"input": Tensor.float32(noise), "target": Tensor.float32([sum(noise)])})
        if self.picture:
            sample["image"] = images.decode(Path(self.path, self.picture).read_bytes(), channels=1)
            assert list(sample["image"].values) == list(range(256))
        return sample

    def misbehave(self):
        if self.does == "divide":
            divide(1, 0)
        elif self.does == "sleep":
            time.sleep(3600)
        elif self.does == "trespass":
            Path("private.txt").read_text()
        elif self.does == "exit":
            os._exit(1)
        elif self.does == "hoard":
            self.files = [os.open(f"{self.path}/open.txt", os.O_RDONLY) for _ in range(5000)]
