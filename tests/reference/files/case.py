"""A case is a config whose evaluation set is shown to the `spy` plugin, and what it must see."""

import json
from itertools import count
from pathlib import Path

import numpy as np

NUMBERS = count()
REST = """
model.plugin = "spy"
loss.plugin = "spy"
metrics = [{ plugin = "spy" }]
optimizer.kind = "sgd"
train = { max_steps = 0, batch = 1 }
"""


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def put(path, contents):
    """Writes bytes, or text as it is, and gives the path."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


def case(name, table, train=None, limits=None, rest=REST, **expected):
    tables = {"data.train": train or table, "data.eval": table, "limits": limits or {}}
    text = "".join(f"{key} = {toml(value)}\n" for key, value in tables.items())
    return {"name": name, "config": put(f"case{next(NUMBERS)}.toml", text + rest), **expected}


def gives(name, table, train=None, limits=None, tolerance=0, classes=None, log=(), **fields):
    """Each field has a row a sample. Fields that are not named are not compared."""
    rows = {
        field: [{"shape": np.shape(row), "values": np.ravel(row).tolist()} for row in rows]
        for field, rows in fields.items()
    }
    return case(
        name, table, train, limits, fields=rows, tolerance=tolerance, classes=classes, log=log
    )


def scores(name: str, table: dict, rest: dict, figures: dict[str, float]) -> dict:
    """A run with the other tables in `rest` ends with these figures."""
    text = "".join(f"{key} = {toml(value)}\n" for key, value in rest.items())
    return case(name, table, rest=text, figures=figures, log=())


def refused(name, table, *error, train=None, limits=None):
    return case(name, table, train, limits, error=error)
