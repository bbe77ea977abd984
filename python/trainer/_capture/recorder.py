"""Writes down each operation that reaches PyTorch's dispatcher.

A tensor that follows from constants alone is real, so Python may look at it. Any other is fake,
and has a value in the graph. Autograd runs as usual, and says where no gradient flows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from .._batches import engine_dtype
from .aliases import Alias, Storage
from .dispatched import changed_by, flatten, is_composite, map_arguments, name_of, tensors_in
from .graph import Graph, Value
from .guards import Guards
from .ops import OPERATORS, Call
from .ops.creation import RANDOM
from .ops.rules import Rule
from .problems import Problem, Unsupported, users_line
from .sizes import SYMBOLIC, plain, shape_of

READS_A_VALUE = (
    "it takes a tensor's value into Python, so the graph would depend on the data; "
    "use `torch.where`"
)
# The inputs that stand for what has no value.
MISSING = "missing"
_PLACEMENT = {
    "dtype",
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "implicit",
}
_NO_FAKE = (
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.DataDependentOutputException,
    fake_tensor.UnsupportedOperatorException,
)


class BufferWritten(Exception):
    """One that was taken for a constant. The capture starts again."""


def _memory(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph, self.sizes = Graph(), Guards()
        self.fakes = FakeTensorMode(shape_env=self.sizes.environment)
        self.problems: list[Problem] = []
        # By `id`. The tensors are kept, so that no id is used twice.
        self.aliases: dict[int, tuple[torch.Tensor, Alias]] = {}
        self.sharing_memory: dict[int, list[torch.Tensor]] = {}
        self.stand_ins: dict[int, torch.Tensor] = {}
        # A function that stays whole is running, for its result's shape and `requires_grad` alone.
        self.is_paused = False
        # Within a decomposition, which runs below autograd.
        self.depth = 0

    def bind(self, tensor: torch.Tensor, alias: Alias) -> Alias:
        self.aliases[id(tensor)] = tensor, alias
        self.sharing_memory.setdefault(_memory(tensor), []).append(tensor)
        return alias

    def hold(self, tensor: torch.Tensor, value: Value | None) -> None:
        self.bind(tensor, Alias(Storage(tensor, value)))

    def fake(self, shape: Any, dtype: torch.dtype, value: Value) -> torch.Tensor:
        with self.fakes:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        self.hold(tensor, value)
        return tensor

    def alias(self, tensor: torch.Tensor) -> Alias:
        if id(tensor) in self.aliases:
            return self.aliases[id(tensor)][1]
        # Autograd hands a saved tensor back as another object.
        for other in reversed(sharers := self.sharing_memory.get(_memory(tensor), [])):
            layouts = [
                (shape_of([*it.shape, *it.stride(), it.storage_offset()]), it.dtype)
                for it in (tensor, other)
            ]
            if layouts[0] == layouts[1]:
                return self.bind(tensor, self.alias(other))
        if isinstance(tensor, FakeTensor):
            self.refuse("it uses a result of an operation that cannot be captured")
            self.hold(tensor, self.placeholder(tensor))
            return self.alias(tensor)
        if any(self.alias(other).storage.name for other in sharers):
            self.refuse("it uses a view of a parameter or buffer that was taken before `forward`")
        elif tensor.requires_grad:
            self.refuse(
                "it uses a tensor that requires a gradient, and is not among the model's parameters"
            )
        return self.bind(tensor, Alias(Storage(tensor, None, is_outside=True)))

    def is_known(self, leaf: Any) -> bool:
        if isinstance(leaf, torch.Tensor):
            return not isinstance(leaf, FakeTensor) and self.alias(leaf).storage.value is None
        return not isinstance(leaf, SYMBOLIC)

    def read(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return plain(leaf)
        value = (
            self.graph.constant(leaf) if self.is_known(leaf) else self.alias(leaf).read(self.graph)
        )
        is_tracked = self.depth or (leaf.requires_grad and torch.is_grad_enabled())
        return value if is_tracked else value.detach()

    def write(self, tensor: torch.Tensor, new: Value) -> None:
        alias = self.alias(tensor)
        if alias.storage.is_outside and alias.storage.value is None:
            if alias.storage.name:
                raise BufferWritten(alias.storage.name)
            raise Unsupported(
                "it changes a tensor that outlives `forward`; register that as a buffer"
            )
        old = alias.read(self.graph)
        new = new.cast(old.dtype).broadcast(old.shape)
        if tensor.requires_grad and not torch.is_grad_enabled() and not self.depth:
            new = new.with_gradient_of(old)
        alias.write(self.graph, new)

    def placeholder(self, tensor: torch.Tensor) -> Value:
        return self.graph.input(
            f"{MISSING} {len(self.aliases)}", tensor.shape, engine_dtype(tensor.dtype)
        )

    def refuse(self, what: str) -> None:
        self.problems.append(Problem(users_line(), what))

    @contextmanager
    def noting(self, results: Any = ()) -> Iterator[None]:
        """After a problem the trace goes on, so that all are listed at once."""
        try:
            yield
        except Unsupported as problem:
            self.refuse(str(problem))
            for tensor in tensors_in(results):
                if id(tensor) not in self.aliases:
                    self.hold(tensor, self.placeholder(tensor))

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.prim.device.default:
            return torch.device("meta") if self.fakes.in_kernel_invocation else torch.device("cpu")
        with torch._C.DisableTorchFunction():
            return self.dispatch(func, args, kwargs or {})

    def dispatch(self, operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name_of(operator)
        if name in ("lift_fresh", "lift_fresh_copy") and id(args[0]) not in self.aliases:
            self.hold(args[0], None)
        if is_composite(operator):
            with self:
                return operator.decompose(*args, **kwargs)
        changed = changed_by(operator, args, kwargs)
        is_metadata = torch.Tag.inplace_view in operator.tags
        is_random = (
            name in RANDOM
            or name.removesuffix("_") in RANDOM
            or torch.Tag.nondeterministic_seeded in operator.tags
        )
        if (
            not is_random
            and all(map(self.is_known, flatten([args, kwargs])))
            and not any(self.alias(it).storage.is_outside for it in changed)
        ):
            return self.run_really(operator, args, kwargs, is_metadata)

        problems = len(self.problems)
        result = self.run_fake(operator, args, kwargs)
        if changed and isinstance(result, torch.Tensor):
            result = changed[0]
        if self.is_paused or len(self.problems) > problems or not (changed or tensors_in(result)):
            return result
        self.graph.line = users_line()
        with self.noting(result):
            if kwargs.get("generator") is not None:
                raise Unsupported("a `generator` of its own cannot be captured; leave it out")
            if is_metadata and not isinstance(result, FakeTensor):
                operator(*args, **kwargs)
            if operator.is_view or is_metadata:
                self.record_view(name, args, kwargs, result)
            else:
                self.record(operator, args, kwargs, changed, changed or tensors_in(result))
        return result

    def run_really(
        self, operator: OpOverload, args: Any, kwargs: dict[str, Any], is_metadata: bool
    ) -> Any:
        if is_metadata:
            # Its storage keeps the shape that the views so far start from.
            storage = self.alias(args[0]).storage
            storage.root = storage.root.detach()
        result = operator(*map_arguments(_on_cpu, args), **map_arguments(_on_cpu, kwargs))
        if operator.is_view or is_metadata:
            self.record_view(name_of(operator), args, kwargs, result)
        elif not operator._schema.is_mutable:
            for tensor in tensors_in(result):
                self.hold(tensor.zero_() if "empty" in name_of(operator) else tensor, None)
        return result

    def stand_in(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or isinstance(leaf, FakeTensor):
            return _on_cpu(leaf)
        self.alias(leaf)
        if id(leaf) not in self.stand_ins or self.stand_ins[id(leaf)].stride() != leaf.stride():
            with self.fakes:
                self.stand_ins[id(leaf)] = torch.empty_strided(
                    leaf.shape, leaf.stride(), dtype=leaf.dtype, device="cpu"
                )
        return self.stand_ins[id(leaf)]

    def run_fake(self, operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_arguments(self.stand_in, (args, kwargs))
        try:
            if torch.Tag.data_dependent_output in operator.tags and not tensors_in(
                result := self.guess(operator, args, kwargs)
            ):
                self.refuse(READS_A_VALUE)
                return result
            with self.fakes, self.sizes.suppressed("convolution" in name_of(operator)):
                return operator(*args, **kwargs)
        except _NO_FAKE as error:
            is_unknown = isinstance(error, fake_tensor.UnsupportedOperatorException)
            why = (
                "cannot be captured"
                if is_unknown
                else "gives a shape that depends on values; use `torch.where`"
            )
            self.refuse(f"`{name_of(operator)}` {why}")

        def as_fake(leaf: Any) -> Any:
            return (
                self.fake(leaf.shape, leaf.dtype, self.placeholder(leaf))
                if isinstance(leaf, torch.Tensor)
                else leaf
            )

        return map_arguments(as_fake, self.guess(operator, args, kwargs))

    def guess(self, operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Its result for tensors of ones, for the trace to go on with."""

        def example(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                shape = [self.sizes.hint(it) for it in shape_of(leaf.shape)]
                return torch.full(
                    shape, leaf.dim() > 0 or leaf.dtype != torch.bool, dtype=leaf.dtype
                )
            return self.sizes.hint(plain(leaf))

        return operator(*map_arguments(example, args), **map_arguments(example, kwargs))

    def apply(
        self, rule: Rule, results: list[torch.Tensor], args: Any, kwargs: dict[str, Any]
    ) -> tuple[list[Value], Call]:
        call = Call.giving(self.graph, self.sizes, results)
        given = rule(call, *args, **kwargs)
        values = given if isinstance(given, list) else [given]
        return [
            value.cast(engine_dtype(it.dtype)) for value, it in zip(values, results, strict=False)
        ], call

    def record_view(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        parent, results, rule = self.alias(args[0]), tensors_in(result), OPERATORS.get(name)
        if not results:
            return
        call = Call.giving(self.graph, self.sizes, results)
        rest, options = map_arguments(plain, (args[1:], _options(kwargs)))
        is_cut = name == "detach" or not (self.depth or torch.is_grad_enabled())
        # PyTorch detaches what it has just made, and that may yet be given a gradient in place.
        is_cut = is_cut and not self.is_known(args[0]) and parent.read(self.graph).is_differentiable

        @cache
        def views(source: Value) -> list[Value]:
            if rule is None:
                raise Unsupported(f"`{name}` cannot be captured")
            given = rule(call, source.detach() if is_cut else source, *rest, **options)
            return given if isinstance(given, list) else [given]

        for nth, tensor in enumerate(results):
            self.bind(tensor, Alias(parent.storage, parent, lambda it, nth=nth: views(it)[nth]))  # type: ignore[misc]
        if rule is None and not self.is_known(results[0]):
            for tensor in results:
                self.hold(tensor, self.placeholder(tensor))
            raise Unsupported(f"`{name}` cannot be captured")

    def record(
        self,
        operator: OpOverload,
        args: Any,
        kwargs: dict[str, Any],
        changed: list[torch.Tensor],
        results: list[torch.Tensor],
    ) -> None:
        name, kwargs = name_of(operator), {key: it for key, it in kwargs.items() if key != "out"}
        if rule := OPERATORS.get(name):
            values, _ = self.apply(
                rule, results, *map_arguments(self.read, (args, _options(kwargs)))
            )
        else:
            values = self.decompose(operator, args, kwargs)
        for tensor, value in zip(results, values, strict=False):
            if changed:
                self.write(tensor, value)
            else:
                self.hold(
                    tensor, value.broadcast(tensor.shape) if value.rank < tensor.dim() else value
                )
        # Such as a pooling's indices, which few read.
        for tensor in [] if changed else results[len(values) :]:
            self.hold(tensor, self.placeholder(tensor))

    def decompose(self, operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Value]:
        name = name_of(operator)
        if name.startswith("_foreach_"):
            function = _for_each(getattr(torch.ops.aten, name.removeprefix("_foreach_")))
        elif operator._schema.is_mutable:
            is_plain = (
                name != operator.overloadpacket.__name__
                or operator._schema.arguments[-1].name == "out"
            )
            function = getattr(torch.ops.aten, name, None) if is_plain else None
        else:
            function = decomposition_table.get(operator)
        if function is None:
            raise Unsupported(f"`{name}` cannot be captured")

        def copy(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            with self.fakes:
                tensor = torch.ops.aten.alias(self.stand_in(leaf))
            self.hold(tensor, self.read(leaf))
            return tensor

        args, kwargs = map_arguments(copy, (args, kwargs))
        before = len(self.problems)
        self.depth += 1
        try:
            with self:
                results = function(*args, **kwargs)
            values = [self.read(tensor) for tensor in tensors_in(results)]
        finally:
            self.depth -= 1
        if len(self.problems) > before:
            del self.problems[before:]
            raise Unsupported(f"`{name}` cannot be captured")
        return values


def _on_cpu(leaf: Any) -> Any:
    if isinstance(leaf, torch.device):
        return torch.device("cpu")
    return leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf


def _options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: it for key, it in kwargs.items() if key not in _PLACEMENT and key != "generator"}


def _for_each(function: Any) -> Any:
    def apply(*args: Any, **kwargs: Any) -> list[Any]:
        each = (it if isinstance(it, list | tuple) else [it] * len(args[0]) for it in args)
        return [function(*own, **kwargs) for own in zip(*each, strict=True)]

    return apply
