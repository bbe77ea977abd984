"""Each kind's interface in `wit/kinds.wit`, implemented for a subclass of the kind."""

import json
import random
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from wit_world.imports import host
from wit_world.imports import types as wit

from .. import config, kinds
from ..data import Sample
from ..graph import Graph
from ..key import Key
from . import checks, discovery, lift, lower
from .boundary import exported
from .lower_graph import lower_graph

Plugin = TypeVar("Plugin")
StatefulPlugin = TypeVar("StatefulPlugin", bound=kinds.Stateful)


def _seeded(key: Key) -> Key:
    """Makes the `random` module follow the key, whatever this instance was asked before."""
    random.seed(key.value)
    return key


class _Export(Generic[Plugin]):
    def __init__(self, cls: type[Plugin]) -> None:
        self._cls = cls
        schema = config.schema(cls)
        if issubclass(cls, kinds.Declaring):
            schema["x-depends-on"] = cls.depends_on
        self._schema = json.dumps(schema, allow_nan=False)
        self._opened: Plugin | None = None

    def schema(self) -> str:
        return self._schema

    @property
    def _plugin(self) -> Plugin:
        if self._opened is None:
            raise RuntimeError("the plugin was called before `open`")
        return self._opened

    def _configure(self, table: str) -> Plugin:
        return config.parse(self._cls, json.loads(table))

    def _open(self, table: str, argument: object) -> None:
        plugin: Any = self._configure(table)
        checks.nothing(plugin.open(argument), "the result of `open`")
        self._opened = plugin


class _StatefulExport(_Export[StatefulPlugin]):
    @exported
    def save(self) -> bytes:
        return checks.binary(self._plugin.save(), "the result of `save`")

    @exported
    def restore(self, state: bytes) -> None:
        self._plugin.restore(state)


class Dataset(_Export[kinds.Dataset]):
    @exported
    def build_index(self, table: str, role: wit.Role) -> None:
        _seeded(Key(role.key))
        self._configure(table).build_index(lift.role(role))

    @exported
    def open(self, table: str, role: wit.Role) -> None:
        self._key = _seeded(Key(role.key))
        self._open(table, lift.role(role))

    @exported
    def describe(self) -> wit.Description:
        return lower.description(self._plugin.describe(), "the result of `describe`")

    @exported
    def revise(self, revision: bytes) -> None:
        self._plugin.revise(revision)

    @exported
    def get(self, indices: list[int]) -> list[wit.Sample]:
        return self._samples(indices, self._plugin.get, "the result of `get`")

    @exported
    def peek(self, indices: list[int], fields: list[str]) -> list[wit.Sample]:
        peek = self._plugin.peek
        return self._samples(indices, lambda index: peek(index, fields), "the result of `peek`")

    @exported
    def name(self, index: int) -> str:
        return self._name(index)

    def _name(self, index: int) -> str:
        return checks.text(self._plugin.name(index), "the result of `name`")

    def _samples(
        self, indices: list[int], get: Callable[[int], Sample], what: str
    ) -> list[wit.Sample]:
        samples = []
        for place, index in enumerate(indices):
            host.begin_sample(place)
            _seeded(self._key.at(index))
            sample = lower.sample(get(index), what)
            sample.name = self._name(index)
            samples.append(sample)
        return samples


class Transform(_Export[kinds.Transform]):
    def __init__(self, cls: type[kinds.Transform]) -> None:
        super().__init__(cls)
        self._stage = checks.case(discovery.stage(cls), wit.Stage, "the stage")

    @exported
    def open(self, table: str, data: wit.Description) -> tuple[wit.Stage, wit.Description]:
        description = lift.description(data)
        self._open(table, description)
        return self._stage, lower.description(description, "the description")

    @exported
    def map_samples(self, samples: list[wit.Sample], keys: list[int]) -> list[wit.Sample]:
        results = []
        for place, (sample, key) in enumerate(zip(samples, keys, strict=True)):
            host.begin_sample(place)
            mapped = self._plugin.map_sample(lift.sample(sample), _seeded(Key(key)))
            result = lower.sample(mapped, "the result of `map_sample`")
            result.name = result.name or sample.name
            results.append(result)
        return results

    @exported
    def collate(self, samples: list[wit.Sample], key: int) -> wit.Batch:
        batch = self._plugin.collate([lift.sample(each) for each in samples], _seeded(Key(key)))
        return lower.batch(batch, "the result of `collate`")

    @exported
    def map_batch(self, batch: wit.Batch, key: int) -> wit.Batch:
        mapped = self._plugin.map_batch(lift.batch(batch), _seeded(Key(key)))
        return lower.batch(mapped, "the result of `map_batch`")


class Sampler(_StatefulExport[kinds.Sampler]):
    @exported
    def open(self, table: str, data: wit.Description) -> None:
        self._open(table, lift.description(data))

    @exported
    def prepare(self, epoch: wit.Epoch) -> wit.Request:
        _seeded(Key(epoch.key))
        return lower.request(self._plugin.prepare(lift.epoch(epoch)), "the result of `prepare`")

    @exported
    def page(self, epoch: wit.Epoch, first: int, count: int) -> list[int]:
        epoch = lift.epoch(epoch)
        indices = []
        for position in range(first, first + count):
            _seeded(epoch.key.at(position))
            indices.append(checks.u64(self._plugin.index(epoch, position), "the result of `index`"))
        return indices

    @exported
    def observe(self, observation: wit.Observation) -> None:
        self._plugin.observe(lift.observation(observation))


def _build(build: Callable[[Graph], object], graph: Graph) -> wit.Graph:
    checks.nothing(build(graph), "`build` gives its outputs to `graph.output`, so its result")
    return lower_graph(graph)


class Model(_Export[kinds.Model]):
    @exported
    def open(self, table: str, data: wit.Description) -> None:
        self._open(table, lift.description(data))

    @exported
    def build(self, mode: wit.Mode, inputs: list[tuple[str, wit.TensorType]]) -> wit.Graph:
        return _build(self._plugin.build, Graph(lift.case(mode), lift.tensor_types(inputs)))


class Loss(_Export[kinds.Loss]):
    @exported
    def open(self, table: str, data: wit.Description) -> wit.Objective:
        self._open(table, lift.description(data))
        form = wit.Form.GRAPH if isinstance(self._plugin, kinds.GraphLoss) else wit.Form.SANDBOX
        return lower.objective(self._plugin.objective(), form, "the result of `objective`")

    @exported
    def build(self, inputs: list[tuple[str, wit.TensorType]]) -> wit.Graph:
        if not isinstance(self._plugin, kinds.GraphLoss):
            raise TypeError("a loss in sandbox form has no graph")
        return _build(self._plugin.build, Graph("train", lift.tensor_types(inputs)))

    @exported
    def compute(self, batch: wit.Batch, want_gradients: bool) -> wit.LossValue:
        if not isinstance(self._plugin, kinds.SandboxLoss):
            raise TypeError("a loss in graph form does not compute")
        value = self._plugin.compute(lift.batch(batch), want_gradients)
        return lower.loss_value(value, "the result of `compute`")


class Metric(_Export[kinds.Metric[Any, Any]]):
    @exported
    def open(self, table: str, data: wit.Description) -> None:
        self._open(table, lift.description(data))
        self._tally = self._plugin.tally()

    @exported
    def records(self, batch: wit.Batch) -> list[str]:
        records = self._plugin.records(lift.batch(batch))
        return checks.each(records, checks.as_json, "the results of `records`")

    @exported
    def fold(self, records: list[str]) -> None:
        fold: Callable[[Any, Any], object] = self._plugin.fold
        for record in records:
            folded = fold(self._tally, json.loads(record))
            checks.nothing(folded, "`fold` changes the tally in place, so its result")

    @exported
    def finish(self) -> list[wit.Figure]:
        empty = self._plugin.tally()
        tally, self._tally = self._tally, empty
        return checks.each(self._plugin.finish(tally), lower.figure, "the results of `finish`")


class Scheduler(_StatefulExport[kinds.Scheduler]):
    @exported
    def open(self, table: str, groups: list[wit.Group]) -> None:
        self._open(table, [lift.group(group) for group in groups])

    @exported
    def decide(self, progress: wit.Progress) -> wit.Decision:
        return lower.decision(self._plugin.decide(lift.progress(progress)), "the rates of `decide`")

    @exported
    def observe(self, evaluation: wit.Evaluation) -> None:
        self._plugin.observe(lift.evaluation(evaluation))
