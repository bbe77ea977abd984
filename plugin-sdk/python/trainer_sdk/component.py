"""The entry module for componentize-py, which runs it at build time and keeps the memory.

It imports the author's `plugin`. componentize-py then asks it for each interface of the worlds.
"""

import gc
import importlib
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from . import kinds
from ._guest import discovery, exports, preload, report
from ._guest.boundary import sources

_NO_MODULE = (
    "A plugin can import the standard library, the project's files, and pure-Python packages\n"
    "of the active virtual environment. It cannot import native code, such as NumPy's."
)


def _explain(_type: object, error: BaseException, _traceback: object) -> None:
    sources.keep_blamed(error)
    print(report.message(error), file=sys.stderr)
    for frame in sources.trace(error):
        print(f"    in {frame}", file=sys.stderr)
    if isinstance(error, ImportError):
        print(_NO_MODULE, file=sys.stderr)


def _export(export: Callable[[Any], object], *bases: type) -> Callable[[], object]:
    # componentize-py asks for an object for each function, and they must share the opened plugin.
    return cache(lambda: export(discovery.find(_plugin, *bases)))


sys.excepthook = _explain
sys.dont_write_bytecode = True
preload.lazy_modules()
_plugin = importlib.import_module("plugin")
sources.keep_imported()
preload.end_imports()

# Recursion by way of C, as in `__getattr__`, overflows the Wasm stack well before the usual 1000.
sys.setrecursionlimit(200)

# Instances share this memory until they write to it, which a collection would do to all of it.
gc.collect()
gc.freeze()

Dataset = _export(exports.Dataset, kinds.Dataset)
Transform = _export(exports.Transform, kinds.Transform)
Sampler = _export(exports.Sampler, kinds.Sampler)
Model = _export(exports.Model, kinds.Model)
Loss = _export(exports.Loss, kinds.GraphLoss, kinds.SandboxLoss)
Metric = _export(exports.Metric, kinds.Metric)
Scheduler = _export(exports.Scheduler, kinds.Scheduler)
