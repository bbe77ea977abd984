"""The host's services in a component, and stand-ins for them anywhere else."""

import sys

if sys.platform == "wasi":
    from ._guest import services
else:
    from . import _native as services

__all__ = ["services"]
