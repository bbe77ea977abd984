"""A graph under construction."""

import json
from collections.abc import Mapping, Sequence

from .._names import find
from .._services import services
from ..data import Mode
from ..tensor import Tensor, TensorType
from .init import Init
from .nodes import Average, Follow, Increment, Input, Node, Operation, Rule, Variable
from .value import Value


class Graph:
    """Inputs, variables and operations, and the outputs that the host takes from them."""

    def __init__(self, mode: Mode, inputs: Mapping[str, TensorType]) -> None:
        self.mode = mode
        """A loss has one graph for every mode, and sees "train"."""
        self.inputs = inputs
        self.nodes: list[Node] = []
        self.outputs: dict[str, int] = {}
        self.updates: list[tuple[str, Rule]] = []
        self._variables: dict[str, Value] = {}

    @property
    def is_training(self) -> bool:
        return self.mode == "train"

    def input(self, name: str) -> Value:
        """A field of the micro-batch or, in a loss, an output of the model."""
        return self._push(Input(name), find(self.inputs, name))

    def output(self, name: str, value: Value) -> None:
        """Gives a value to the host under this name."""
        if name in self.outputs:
            raise ValueError(f"there are two outputs named `{name}`")
        self.outputs[name] = self._node_of(value)

    def constant(self, tensor: Tensor) -> Value:
        """A tensor that never changes and is not saved."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"a constant must be a Tensor, not {type(tensor).__name__}")
        return self._push(tensor, tensor.type)

    def uniform(self, shape: Sequence[int]) -> Value:
        """Fresh numbers on [0, 1) for each micro-batch."""
        return self.apply("random", distribution="uniform", shape=shape)

    def normal(self, shape: Sequence[int]) -> Value:
        """Fresh standard normal numbers for each micro-batch."""
        return self.apply("random", distribution="normal", shape=shape)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        """Concatenates values along an existing axis."""
        if not parts:
            raise ValueError("there is nothing to concatenate")
        return self.apply("concat", *parts, axis=parts[0].axis(axis))

    def stack(self, parts: Sequence[Value], axis: int) -> Value:
        """Stacks values along a new axis."""
        return self.concat([part.unsqueeze(axis) for part in parts], axis)

    def parameter(self, name: str, shape: Sequence[int], init: Init) -> Value:
        """A variable that the optimizer changes. Declaring a name again gives the same one."""
        return self._declare(Variable(name, "parameter", tuple(shape), init))

    def frozen(self, name: str, shape: Sequence[int], init: Init) -> Value:
        """A variable that is saved and loaded, and that nothing changes."""
        return self._declare(Variable(name, "frozen", tuple(shape), init))

    def buffer(self, name: str, shape: Sequence[int], init: Init) -> Value:
        """A variable that an update rule changes."""
        return self._declare(Variable(name, "buffer", tuple(shape), init))

    def tied(self, name: str) -> Value:
        """The variable already declared under this name, to use its weights in a second place."""
        return find(self._variables, name)

    def update_average(self, buffer: str, value: Value, weight: float, momentum: float) -> None:
        """At each step, moves a buffer by `momentum` toward the mean of `value`.

        The mean is over the step's micro-batches, in which this one counts `weight` times.
        """
        self._update(buffer, Average(self._node_of(value), weight, momentum))

    def update_follow(self, buffer: str, variable: str, momentum: float) -> None:
        """At each step, moves a buffer by `momentum` toward a variable's new value."""
        self._update(buffer, Follow(variable, momentum))

    def update_count(self, buffer: str) -> None:
        """At each step, adds one to a buffer."""
        self._update(buffer, Increment())

    def apply(self, op: str, *inputs: Value, **attributes: object) -> Value:
        """Adds any operation, as `graph.apply("softmax", x, axis=1)`. No axis may be negative."""
        text = json.dumps({"op": op, **attributes}, allow_nan=False, default=list)
        operation = Operation(text, tuple(map(self._node_of, inputs)))
        return self._push(operation, services.infer(text, [value.type for value in inputs]))

    def _declare(self, variable: Variable) -> Value:
        name = variable.name
        if name not in self._variables:
            self._variables[name] = self._push(variable, TensorType("float32", variable.shape))
        value = self._variables[name]
        if self.nodes[value.node] != variable:
            raise ValueError(f"`{name}` is declared as {self.nodes[value.node]}, then {variable}")
        return value

    def _update(self, buffer: str, rule: Rule) -> None:
        # Only a training graph has rules, so the same model code serves every mode.
        if self.is_training:
            self.updates.append((buffer, rule))

    def _push(self, node: Node, type: TensorType) -> Value:
        self.nodes.append(node)
        return Value(self, len(self.nodes) - 1, type)

    def _node_of(self, value: Value) -> int:
        if not isinstance(value, Value):
            raise TypeError(f"expected a Value of the graph, not {type(value).__name__}")
        if value.graph is not self:
            raise ValueError("that value belongs to another graph")
        return value.node
