"""Writes ONNX files for the digits that no exporter would: `NAME.onnx` for each of `FILES`."""

from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

node = helper.make_node
SCORES = node("MatMul", ["x", "w"], ["y"])


def weight(dims=(64, 10), **external):
    tensor = numpy_helper.from_array(np.zeros((64, 10), "float32"), "w")
    tensor.dims[:] = dims
    for key, value in external.items():
        tensor.ClearField("raw_data")
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def model(
    nodes=(SCORES,), stored=None, inputs=("x",), outputs=("y",), shape=("batch", 64), more=()
):
    def ports(names, shape):
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in names]

    graph = helper.make_graph(
        nodes, "", ports(inputs, shape), ports(outputs, None), [stored or weight(), *more]
    )
    return helper.make_model(graph).SerializeToString()


def nested(depth):
    """Branches in branches, deeper than protobuf's own library will write."""

    def field(tag, inside):
        size = len(inside)
        length = [size & 127 | 128, size >> 7 & 127 | 128, size >> 14]
        return bytes([tag << 3 | 2, *length]) + inside

    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))
    return field(7, graph)


def shaped(*sizes):
    return node("Constant", [], ["shape"], value_ints=sizes)


HALVES = np.linspace(-0.1, 0.1, 640).astype("float16").reshape(64, 10)
FILES = {
    "sound": model(),
    "half": model(
        [node("Cast", ["w"], ["wide"], to=TensorProto.FLOAT), node("MatMul", ["x", "wide"], ["y"])],
        stored=numpy_helper.from_array(HALVES, "w"),
    ),
    "widened": model(stored=numpy_helper.from_array(HALVES.astype("float32"), "w")),
    "image": model(
        [node("Flatten", ["x"], ["z"]), node("MatMul", ["z", "w"], ["y"])], shape=(1, 1, 8, 8)
    ),
    "ports": model(
        [node("Add", ["x", "input"], ["z"]), node("MatMul", ["z", "w"], ["y"])],
        inputs=["x", "input"],
        outputs=["z", "y"],
    ),
    "random": model(
        [
            SCORES,
            node("RandomNormalLike", ["x"], ["normal"], mean=3.0, scale=2.0),
            node("RandomUniformLike", ["x"], ["uniform"], low=1.0, high=7.0),
            node("RandomNormal", [], ["shaped_normal"], shape=[1, 64]),
            node("RandomUniform", [], ["shaped_uniform"], shape=[1, 64]),
        ],
        outputs=["y", "normal", "uniform", "shaped_normal", "shaped_uniform"],
        shape=(1, 64),
    ),
    "unsupported": model(
        [
            node("Tan", ["x"], ["a"], "first"),
            node("Tan", ["a"], ["b"], "second"),
            node("Fused", ["b"], ["c"], "third", domain="org.example"),
            node("Relu", ["c"], ["y"], "fourth", leak=0.1),
            node("Det", ["x"], ["unread"], "fifth"),
        ]
    ),
    "centring": model(
        [node("Sub", ["x", "mean"], ["z"]), node("MatMul", ["z", "w"], ["y"])],
        more=[numpy_helper.from_array(np.ones(64, "float32"), "mean")],
    ),
    "masking": model(
        [node("Mul", ["x", "mask"], ["y"])], inputs=["x", "mask"], shape=("batch", "length")
    ),
    "narrow": model(shape=("batch", 63)),
    "unbatched": model([node("ReduceSum", ["x"], ["y"], keepdims=0)], shape=(1, 64)),
    "quantized": model(stored=numpy_helper.from_array(np.zeros((64, 10), "int8"), "w")),
    "circular": model([node("Relu", ["y"], ["a"]), node("Relu", ["a"], ["y"])]),
    "data-shaped": model([node("ArgMax", ["x"], ["a"]), node("Reshape", ["x", "a"], ["y"])]),
    "vast": model([shaped(1 << 20, 1 << 20), node("ConstantOfShape", ["shape"], ["y"])]),
    "overstated": model(stored=weight((1 << 20, 1 << 10))),
    "negative": model(stored=weight((-64, -10))),
    "nested": nested(10_000),
    "cut": model()[:1000],
    "empty": b"",
    "archive": b"PK\x03\x04",
    "usual": model(stored=weight(location="usual.onnx.data", offset=8, length=2560)),
    "short": model(stored=weight(location="short.onnx.data", offset=(1 << 64) - 1)),
    "alone": model(stored=weight(location="alone.onnx.data")),
    "other": model(stored=weight(location="weights.bin")),
    "above": model(stored=weight(location="digits/../weights.bin")),
    "absolute": model(stored=weight(location=Path("weights.bin").absolute())),
}

for name, contents in FILES.items():
    Path(f"{name}.onnx").write_bytes(contents)
for name in ["short.onnx.data", "weights.bin"]:
    Path(name).write_bytes(bytes(2560))
Path("usual.onnx.data").write_bytes(b"\xff" * 8 + bytes(2560))
