"""An exception in words for the plugin's author: a message, and their own frames."""

import sys
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path

from ..config import ConfigError

_MAX_FRAMES = 20
_SDK = f"{Path(__file__).parents[1]}/"


def message(error: BaseException) -> str:
    """`TypeName: text`, or the text alone for a mistake in the config, which is not in the code."""
    try:
        text = str(error.msg if isinstance(error, SyntaxError) else error)
    except Exception:
        text = ""
    if isinstance(error, ConfigError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


class Sources:
    """The author's files, under the folders that modules are imported from."""

    def __init__(self, project: str, packages: Sequence[str]) -> None:
        self._project = f"{project}/"
        self._roots = [f"{root}/" for root in (project, *packages)]
        self._lines: dict[str, list[str]] = {}

    def keep_imported(self) -> None:
        """Reads the project's modules now, since a running component has no way to."""
        for module in list(sys.modules.values()):
            file = getattr(module, "__file__", None) or ""
            if file.startswith(self._project) and not file.startswith(_SDK):
                self._keep(file)

    def keep_blamed(self, error: BaseException) -> None:
        """Reads the files that an error passed through: a failed import leaves no module."""
        for _, file, _ in _places(error):
            if self._shorten(file):
                self._keep(file)

    def trace(self, error: BaseException) -> list[str]:
        """`function (file:line): source` for each of the author's frames, innermost first."""
        frames = []
        for function, file, line in _places(error):
            if short := self._shorten(file):
                source = "".join(self._lines.get(file, [])[line - 1 : line]).strip()
                frames.append(f"{function} ({short}:{line})" + (f": {source}" if source else ""))
        # A runaway recursion has a thousand frames that say the same.
        return [frame for frame, _ in islice(groupby(reversed(frames)), _MAX_FRAMES)]

    def _keep(self, file: str) -> None:
        self._lines[file] = Path(file).read_text("utf-8-sig", errors="replace").split("\n")

    def _shorten(self, file: str) -> str | None:
        for root in self._roots:
            if file.startswith(root) and not file.startswith(_SDK):
                return file.removeprefix(root)
        return None


def _places(error: BaseException) -> Iterator[tuple[str, str, int]]:
    """Function, file and line, outermost first."""
    step = error.__traceback__
    while step:
        code = step.tb_frame.f_code
        yield code.co_qualname, code.co_filename, step.tb_lineno or 0
        step = step.tb_next
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        yield "<module>", error.filename, error.lineno
