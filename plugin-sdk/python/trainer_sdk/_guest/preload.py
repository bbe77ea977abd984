"""A running component has no files to import from, so all imports happen at build time."""

import codecs
import importlib
import sys
from importlib.machinery import PathFinder

_CODECS = """
    ascii utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be unicode-escape
    latin-1 iso8859-2 iso8859-15 cp437 cp850 cp1250 cp1251 cp1252 koi8-r mac-roman
    shift-jis cp932 euc-jp gbk gb18030 big5 euc-kr cp949
"""

_MODULES = (
    "_strptime",  # datetime.strptime
    "heapq",  # Counter.most_common
    "warnings",  # the interpreter's own warnings
    "wit_world.imports.files",  # componentize-py, after `end_imports`
)


def lazy_modules() -> None:
    """Loads what would otherwise be imported on first use."""
    for codec in _CODECS.split():
        codecs.lookup(codec)
    for module in _MODULES:
        importlib.import_module(module)


def end_imports() -> None:
    """Makes a late import fail at once, and not as a file that the host refused."""
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not PathFinder]
