"""A finished graph in the bindings' types."""

from wit_world.imports import types as wit

from ..graph import Graph, init, nodes
from .checks import case, each, mismatch, named, number, text, u32
from .lower import tensor


def _init(value: object, what: str) -> wit.Init:
    match value:
        case init.Constant(constant):
            return wit.Init_Constant(number(constant, what))
        case init.Uniform(low, high):
            return wit.Init_Uniform((number(low, what), number(high, what)))
        case init.Normal(mean, deviation):
            return wit.Init_Normal((number(mean, what), number(deviation, what)))
        case init.Values(values):
            return wit.Init_Values(each(values, number, what))
        case init.Copy(variable):
            return wit.Init_Copy(text(variable, what))
        case init.Count():
            return wit.Init_Count()
    raise mismatch(value, "made by one of the classes in `init`", what)


def _node(value: object, what: str) -> wit.Node:
    match value:
        case nodes.Input(name):
            return wit.Node_Input(text(name, "an input's name"))
        case nodes.Variable(name, kind, shape, start):
            variable = wit.Variable(
                text(name, "a variable's name"),
                case(kind, wit.VariableKind, f"the kind of `{name}`"),
                each(shape, u32, f"the sizes of `{name}`"),
                _init(start, f"the initialiser of `{name}`"),
            )
            return wit.Node_Variable(variable)
        case nodes.Operation(json, inputs):
            return wit.Node_Operation(wit.Operation(json, list(inputs)))
    return wit.Node_Constant(tensor(value, what))


def _rule(it: nodes.Rule) -> wit.Rule:
    match it:
        case nodes.Average(node, weight, momentum):
            average = wit.Average(node, number(weight, "a weight"), number(momentum, "a momentum"))
            return wit.Rule_Average(average)
        case nodes.Follow(variable, momentum):
            follow = wit.Follow(text(variable, "a variable's name"), number(momentum, "a momentum"))
            return wit.Rule_Follow(follow)
        case nodes.Increment():
            return wit.Rule_Count()


def lower_graph(it: Graph) -> wit.Graph:
    return wit.Graph(
        each(it.nodes, _node, "Graph.nodes"),
        named(it.outputs, u32, "Graph.outputs"),
        [(text(buffer, "a buffer's name"), _rule(rule)) for buffer, rule in it.updates],
    )
