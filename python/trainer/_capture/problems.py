"""What cannot be captured, and the user's line for it."""

import linecache
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import sympy
import torch

from ..errors import CaptureError

_LIBRARIES = (
    *(f"{Path(file).parent}/" for file in (torch.__file__, sympy.__file__)),
    f"{Path(__file__).parent.parent}/",
    "<frozen",
)
_STANDARD = sysconfig.get_path("stdlib")
HOOK = (
    "a hook on a gradient cannot be captured; use a `torch.autograd.Function`, or to clip, "
    "optimizer.clip_norm"
)


class Unsupported(Exception):
    """What the line in hand does. It is noted, and the trace goes on."""


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


NOWHERE = Line("the model", 0)


class Problem(NamedTuple):
    line: Line
    what: str

    def __str__(self) -> str:
        if self.line == NOWHERE:
            return self.what
        source = linecache.getline(*self.line).strip()
        return f"{self.line}: {self.what}" + (f"\n      {source}" if source else "")


def is_users(file: str) -> bool:
    is_standard = file.startswith(_STANDARD) and "-packages/" not in file
    return not is_standard and not file.startswith(_LIBRARIES)


def users_line() -> Line:
    """The innermost one, below the call of the package. Without any, that of `torch.nn`."""
    frame: FrameType | None = sys._getframe(1)
    fallback = NOWHERE
    while frame and frame.f_code.co_name != "run_model":
        line = Line(frame.f_code.co_filename, frame.f_lineno)
        if is_users(line.file):
            return line
        if fallback == NOWHERE and "/torch/nn/" in line.file:
            fallback = line
        frame = frame.f_back
    return fallback


def refusal(problems: Iterable[Problem]) -> CaptureError:
    lines = "".join(f"\n  {problem}" for problem in dict.fromkeys(problems))
    return CaptureError(f"the model cannot be captured:{lines}")
