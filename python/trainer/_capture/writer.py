"""Writes a capture's folder. `plugins/models/torch/src/file.rs` reads it."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .._batches import FLOAT, to_engine
from .cutting import Program
from .graph import Value, ancestors
from .problems import NOWHERE
from .sizes import Size, to_json, varies
from .state import Entry, ModelState
from .trace import Trace, is_too_large

FORMAT = 1
GRAPH, WEIGHTS, CONSTANTS, GUARDS = "graph.json", "weights.bin", "constants.bin", "guards.json"
_SAVED_AS = {torch.int32: "int32", torch.uint8: "uint8", torch.bool: "bool"}
_STORED = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


def _bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _write_graph(folder: Path, contents: Mapping[str, Any]) -> None:
    (folder / GRAPH).write_text(json.dumps(contents, separators=(",", ":"), allow_nan=False))


def add_copies(folder: Path, copies: Sequence[Mapping[str, object]]) -> None:
    _write_graph(folder, json.loads((folder / GRAPH).read_text()) | {"copies": copies})


class Writer:
    def __init__(self, folder: Path, state: ModelState) -> None:
        """Writes the weights."""
        self.folder, self.state = folder, state
        self.places: dict[str, list[Any]] = {}
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / WEIGHTS).open("wb") as file:
            for entry in state.variables():
                self.places[entry.name] = [file.tell(), _STORED.get(entry.tensor.dtype, FLOAT)]
                file.write(
                    _bytes(entry.tensor if entry.tensor.dtype in _STORED else entry.tensor.float())
                )
            self.weights_length = file.tell()

    def write(
        self,
        traces: Sequence[tuple[Trace, Program]],
        terms: Sequence[tuple[str, str]],
        values: Mapping[str, torch.Tensor] = {},
        takes_draws: bool = False,
    ) -> None:
        """For the check, variables may start from other `values`, and draws are inputs."""
        places = dict(self.places)
        with (self.folder / WEIGHTS).open("r+b") as file:
            file.seek(file.truncate(self.weights_length))
            for name, tensor in values.items():
                places[name] = [file.tell(), FLOAT]
                file.write(_bytes(tensor))
        self.constants, self.offsets, self.guards = bytearray(), dict[str, int](), list[str]()
        contents: dict[str, Any] = {
            "format": FORMAT,
            "terms": terms,
            "train": [],
            "evaluate": [],
            "losses": [],
        }
        updated = {name for _, program in traces for name in program.updates}
        contents["variables"] = [
            variable
            for it in self.state.variables()
            for variable in self.variables(it, it.name in updated, places)
        ]
        for number, (trace, program) in enumerate(traces):
            model, loss = _Graphs(self, trace, takes_draws).both(program, f"loss.{number}")
            contents["train" if trace.is_training else "evaluate"].append(model)
            contents["losses"] += [loss] * bool(terms)
        _write_graph(self.folder, contents)
        (self.folder / GUARDS).write_text(json.dumps(self.guards))
        (self.folder / CONSTANTS).write_bytes(self.constants)

    def store(self, key: str, tensor: torch.Tensor) -> int:
        if key not in self.offsets:
            self.offsets[key] = len(self.constants)
            self.constants += _bytes(to_engine(tensor))
        return self.offsets[key]

    def variables(
        self, entry: Entry, is_updated: bool, places: Mapping[str, Any]
    ) -> list[dict[str, Any]]:
        tensor = entry.tensor
        saved_as = FLOAT if tensor.is_floating_point() else _SAVED_AS.get(tensor.dtype, "int64")
        start = (
            {"exact": self.store(entry.name, tensor)}
            if is_too_large(tensor)
            else {"stored": places[entry.name]}
        )
        kind = "parameter" if entry.is_trained else "buffer" if is_updated else "frozen"
        own = {
            "name": entry.name,
            "kind": kind,
            "shape": list(tensor.shape),
            "saved_as": saved_as,
            "start": start,
        }
        return [
            own,
            *(
                own | {"name": it, "kind": "buffer", "start": {"tied": entry.name}}
                for it in entry.names[1:]
            ),
        ]


class _Graphs:
    def __init__(self, writer: Writer, trace: Trace, takes_draws: bool) -> None:
        self.writer, self.trace = writer, trace
        self.draws = {value: nth for nth, value in enumerate(trace.graph.draws) if takes_draws}

    def both(self, program: Program, prefix: str) -> tuple[dict[str, Any], dict[str, Any]]:
        trace, sent, received = self.trace, {}, {}
        for nth, (value, is_in_rows) in enumerate(program.handed.items()):
            name = f"{prefix}.{nth}"
            sent[name] = (
                value.reshape([1, *value.shape]).broadcast([trace.batch_size, *value.shape])
                if is_in_rows
                else value
            )
            taken = trace.graph.input(name, sent[name].shape, value.dtype)
            received[value] = taken.slice(0, 0, 1).reshape(value.shape) if is_in_rows else taken
        model = self.graph(program.outputs | sent, program, {}, list(trace.inputs.values()))
        model["guards"] = [self.guard(*it) for it in trace.sizes.conditions.items()]
        # The sizes of what is gathered follow from that alone.
        fields = [] if program.is_gathered else list(trace.inputs.values())
        return model, self.graph(program.totals, None, received, fields)

    def guard(self, condition: Any, line: Any) -> list[Any]:
        self.writer.guards.append(
            self.trace.describe(condition) + (f" ({line})" if line != NOWHERE else "")
        )
        return [self.size(condition), len(self.writer.guards) - 1]

    def size(self, size: Size) -> Any:
        return to_json(self.trace.sizes.resolve(size))

    def replacement(self, value: Value) -> Value:
        drawn = value.graph.input(f"draw.{self.draws[value]}", value.shape, value.dtype)
        return (
            value.inputs[0] * drawn / (1 - value.attributes["probability"])
            if value.op == "dropout"
            else drawn
        )

    def graph(
        self,
        outputs: Mapping[str, Value],
        program: Program | None,
        given: Mapping[Value, Value],
        inputs: list[Value],
    ) -> dict[str, Any]:
        updates = program.updates if program else {}
        roots = [*outputs.values(), *(it.value for it in updates.values() if it)]
        nodes: list[Any] = []
        places: dict[Value, int] = {}

        def stops(value: Value) -> bool:
            return (
                value in places or value in given or (value in self.draws and value.op != "dropout")
            )

        def add(wanted: Sequence[Value]) -> None:
            for value in ancestors(wanted, stops):
                if value in places:
                    continue
                if value in given or value in self.draws:
                    other = given.get(value) or self.replacement(value)
                    add([other])
                    places[value] = places[other]
                else:
                    places[value] = len(nodes)
                    nodes.append(self.node(value, [places[it] for it in value.inputs], inputs))

        add(roots)
        rules = [
            [
                name,
                "count"
                if it is None
                else {
                    "average": {
                        "value": places[it.value],
                        "weight": self.size(it.weight),
                        "momentum": it.momentum,
                    }
                },
            ]
            for name, it in updates.items()
        ]
        return {
            "inputs": [
                {
                    "name": it.attributes["name"],
                    "dtype": it.dtype,
                    "shape": [*map(self.size, it.shape)],
                }
                for it in inputs
            ],
            "guards": [],
            "nodes": nodes,
            "outputs": [[name, places[value]] for name, value in outputs.items()],
            "updates": rules,
        }

    def node(self, value: Value, sources: list[int], inputs: list[Value]) -> Any:
        settings = value.attributes
        match value.op:
            case "input":
                inputs += [value] * (value not in inputs)
                return {"input": inputs.index(value)}
            case "variable":
                return {"variable": settings["name"]}
            case "constant":
                offset = self.writer.store(
                    settings["digest"], value.graph.tensors[settings["digest"]]
                )
                return {"constant": [value.dtype, value.shape, offset]}
            case "scalar" if varies(settings["value"]) or math.isfinite(settings["value"]):
                return {"scalar": [value.dtype, self.size(settings["value"])]}
            case "scalar":
                offset = self.writer.store(str(settings["value"]), torch.tensor(settings["value"]))
                return {"constant": [FLOAT, [], offset]}
            case "arange":
                return {"arange": self.size(settings["count"])}
        filled = {key: self.attribute(it) for key, it in settings.items() if key != "stream"}
        return {"operation": [{"op": value.op, **filled}, sources]}

    def attribute(self, setting: Any) -> Any:
        if isinstance(setting, tuple):
            return [*map(self.attribute, setting)]
        if not varies(setting):
            return setting
        formula = self.size(setting)
        return formula if isinstance(formula, int) else {"formula": formula}
