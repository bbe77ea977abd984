import json
import unittest
from unittest import mock

from trainer_sdk import Graph, TensorType, _native, init, nn
from trainer_sdk.graph import nodes


def start(shape, mode="train", dtype="float32"):
    return Graph(mode, {"x": TensorType(dtype, shape)}).input("x")


def operation(value):
    return json.loads(value.graph.nodes[value.node].json)


def variables(graph):
    return {node.name: node for node in graph.nodes if isinstance(node, nodes.Variable)}


class NativeTest(unittest.TestCase):
    def test_an_operation_says_that_it_needs_the_host(self):
        with self.assertRaisesRegex(NotImplementedError, "trainer plugin check"):
            start((2,)).relu()


class BuilderTest(unittest.TestCase):
    """What is emitted. Every result here has its first input's type: the rules are the host's."""

    def setUp(self):
        self.enterContext(mock.patch.object(_native, "infer", lambda _, inputs: inputs[0]))

    def test_axes_and_sizes_are_made_explicit(self):
        x = start((2, 3, 4))
        for value, expected in [
            (x.softmax(-1), {"op": "softmax", "axis": 2}),
            (x.sum(), {"op": "reduce", "function": "sum", "axes": [0, 1, 2], "keep_axes": False}),
            (x.flatten(), {"op": "reshape", "shape": [2, 12]}),
            (x.unsqueeze(-1), {"op": "reshape", "shape": [2, 3, 4, 1]}),
            (x.transpose(0, -1), {"op": "permute", "axes": [2, 1, 0]}),
            (
                x.slice(-1, None, None, -2),
                {"op": "slice", "axis": 2, "start": 3, "count": 2, "step": -2},
            ),
        ]:
            self.assertEqual(operation(value), expected)

    def test_a_number_takes_its_side_and_the_values_type(self):
        x = start((2,), dtype="int64")
        left, right = x.graph.nodes[(1 - x).node].inputs
        self.assertEqual((x.graph.nodes[left].dtype, right), ("int64", x.node))
        with self.assertRaisesRegex(ValueError, "does not fit int64"):
            x * 0.5

    def test_layers_have_pytorchs_variables(self):
        x = start((8, 4, 5, 25))
        nn.linear(x, "fc", 3)
        nn.conv2d(x, "conv", 6, (3, 1), groups=2)
        found = variables(x.graph)
        self.assertEqual(
            {name: variable.shape for name, variable in found.items()},
            {"fc.weight": (3, 25), "fc.bias": (3,), "conv.weight": (6, 2, 3, 1), "conv.bias": (6,)},
        )
        self.assertEqual(found["fc.bias"].init, init.Uniform(-0.2, 0.2))

    def test_a_transposed_convolution_has_its_inputs_first(self):
        x = start((8, 4, 5, 25))
        nn.conv_transpose2d(x, "up", 6, (3, 1), stride=2, groups=2)
        shapes = {name: variable.shape for name, variable in variables(x.graph).items()}
        self.assertEqual(shapes, {"up.weight": (4, 3, 3, 1), "up.bias": (6,)})

    def test_only_training_updates_and_drops(self):
        train, evaluate = start((8, 4)), start((8, 4), "evaluate")
        for x in train, evaluate:
            nn.batch_norm(x, "norm")
        self.assertEqual(variables(train.graph), variables(evaluate.graph))
        self.assertEqual((len(train.graph.updates), evaluate.graph.updates), (3, []))
        self.assertIs(nn.dropout(evaluate, 0.5), evaluate)

    def test_a_name_is_one_variable(self):
        graph = start((2,)).graph
        first = graph.parameter("w", [2], init.Constant(0))
        self.assertIs(graph.parameter("w", [2], init.Constant(0)), first)
        with self.assertRaisesRegex(ValueError, "`w` is declared as"):
            graph.parameter("w", [3], init.Constant(0))

    def test_misuse_is_refused(self):
        x = start((2,))
        with self.assertRaisesRegex(ValueError, "another graph"):
            x + start((2,))
        with self.assertRaisesRegex(ValueError, "no dimension 1"):
            x.sum(1)
        with self.assertRaisesRegex(TypeError, "select"):
            bool(x > 0)
