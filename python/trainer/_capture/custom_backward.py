"""The backward of a `torch.autograd.Function`, for an engine that differentiates by itself.

A backward is linear in the gradient, so it is the gradient of its own transpose. Adding that to the
output, less a detached copy, changes no value and gives the gradient that is wanted.
"""

from collections.abc import Iterator, Sequence

from .graph import Value, ancestors
from .problems import Unsupported


def transposed(
    result: Value, gradients: Sequence[Value], nth: int, argument: Value
) -> Value | None:
    """Of the linear map from the `nth` output's gradient to `result`, applied to `argument`.

    It is `None` if that map is zero.
    """
    gradient, first = gradients[nth], min(it.number for it in gradients)
    path, linear = {gradient: None}, set(gradients)
    for value in ancestors([result], stops=lambda it: it.number <= first):
        if any(it in linear for it in value.inputs):
            _check_linear(value, [it in linear for it in value.inputs])
            linear.add(value)
        if any(it in path for it in value.inputs):
            path[value] = None
    if result not in path:
        _require(result in linear or result.as_number() == 0)
        return None
    parts = {result: argument.broadcast(result.shape)}
    for value in reversed([*path][1:]):
        for source, part in _backward(value, parts[value], [it in path for it in value.inputs]):
            part = part.sum_to(source.shape)
            parts[source] = parts[source] + part if source in parts else part
    return parts[gradient]


def _require(is_linear: bool) -> None:
    if not is_linear:
        raise Unsupported(
            "a custom backward is captured only if it is linear in the gradient, since a "
            "micro-batch's gradient has another scale than its batch's"
        )


def _check_linear(value: Value, is_linear: list[bool]) -> None:
    if value.function not in ("add", "sub", "select", "concat"):
        return _require(sum(is_linear) == 1)
    first = int(value.op == "select")
    _require(not any(is_linear[:first]))
    terms = zip(value.inputs[first:], is_linear[first:], strict=True)
    return _require(all(own or term.as_number() == 0 for term, own in terms))


def _backward(value: Value, part: Value, is_on_path: list[bool]) -> Iterator[tuple[Value, Value]]:
    inputs, settings = value.inputs, value.attributes
    x, function = inputs[0], value.function
    match function:
        case "add" | "sub":
            parts = [part, part if function == "add" else -part]
        case "select":
            parts = [part, x.select(part, 0), x.select(0, part)]
        case "concat":
            sizes = [it.shape[settings["axis"]] for it in inputs]
            parts = [
                part.slice(settings["axis"], sum(sizes[:nth]), size)
                for nth, size in enumerate(sizes)
            ]
        case "mul":
            parts = [part * inputs[1], part * x]
        case "div" if is_on_path[0]:
            parts = [part / inputs[1]]
        case "matmul":
            parts = [part.matmul(inputs[1].transpose()), x.transpose().matmul(part)]
        case "linear" if is_on_path[0] and len(inputs) == 2:
            parts = [part.unsqueeze(0).matmul(inputs[1]).reshape(x.shape)]
        case "neg":
            parts = [-part]
        case "broadcast" | "stop_gradient":
            parts = [part]
        case "sum":
            parts = [part.broadcast(x.shape)]
        case "mean":
            parts = [(part * value.count / x.count).broadcast(x.shape)]
        case "reshape":
            parts = [part.reshape(x.shape)]
        case "permute":
            parts = [part.permute([settings["axes"].index(axis) for axis in range(value.rank)])]
        case "pad" if settings["value"] == 0:
            parts = [part.slice(settings["axis"], settings["before"], x.shape[settings["axis"]])]
        case "slice" if settings["step"] == 1:
            axis, start = settings["axis"], settings["start"]
            parts = [part.pad(axis, start, x.shape[axis] - start - settings["count"])]
        case "slice" if settings["step"] == -1:
            parts = [value.with_inputs([part])]
        case "take" | "gather" | "conv2d" | "conv3d" | "conv_transpose2d" | "slice" | "linear":
            raise Unsupported(
                f"a custom backward that applies `{function}` to the gradient cannot be captured"
            )
        case _:
            _require(False)
    yield from (
        pair
        for pair, is_on in zip(zip(inputs, parts, strict=False), is_on_path, strict=False)
        if is_on
    )
