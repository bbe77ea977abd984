"""What surrounds every call from the host, so that no exception becomes a trap."""

import functools
import os
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar

from componentize_py_types import Err
from wit_world.imports import types as wit

from ..config import ConfigError
from . import report
from .checks import text

P = ParamSpec("P")
T = TypeVar("T")

# componentize-py mounts the folders of its Python path as /0, /1 and so on.
sources = report.Sources("/0", [root for root in sys.path if root[1:].isdigit()])

_LATE_IMPORT = "; a plugin has only the modules that plugin.py imports at its top"


def exported(call: Callable[P, T]) -> Callable[P, T]:
    """Raises whatever the call raises as the contract's `error`."""

    @functools.wraps(call)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            # The host keys this. Calls that are given a key seed again from that.
            random.seed(int.from_bytes(os.urandom(8)))
            return call(*arguments, **keywords)
        except BaseException as error:
            failure = _lower(error)
        finally:
            for stream in sys.stdout, sys.stderr:
                with suppress(Exception):
                    stream.flush()
        raise Err(failure)

    return guarded


def _lower(error: BaseException) -> wit.Error:
    message = report.message(error)
    if isinstance(error, ModuleNotFoundError):
        message += _LATE_IMPORT
    return wit.Error(
        text(message, "the message"),
        text(str(error.key), "the key") if isinstance(error, ConfigError) else None,
        [text(frame, "a frame") for frame in sources.trace(error)],
    )
