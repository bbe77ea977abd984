"""What a `Field` or a variable's declaration cannot say."""

import json
from typing import Any

from ._services import services


def set_variable(name: str, **attributes: object) -> None:
    """For a model, by the end of its first `build`: `set_variable("mask", dtype="bool")`."""
    services.set_attributes("variable", name, json.dumps(attributes))


def set_field(name: str, **attributes: object) -> None:
    """For a dataset or a transform, as it opens: `set_field("target", class_order="by-name")`."""
    services.set_attributes("field", name, json.dumps(attributes))


def of_field(name: str) -> dict[str, Any]:
    """Those that this plugin has set, or else that came with the field."""
    found: dict[str, Any] = json.loads(services.field_attributes(name))
    return {key: value for key, value in found.items() if value is not None}
