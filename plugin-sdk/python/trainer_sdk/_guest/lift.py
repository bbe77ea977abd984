"""From the bindings' types to the SDK's."""

from array import array
from typing import Any

from wit_world.imports import types as wit

from ..data import Batch, Description, Field, Role, Sample
from ..key import Key
from ..tensor import Tensor, TensorType
from ..training import Epoch, Evaluation, Figure, Group, Observation, Progress

_TYPECODES = {wit.Elements_Float32: "f", wit.Elements_Int64: "q", wit.Elements_Uint8: "B"}


def case(member: Any) -> Any:
    """A member of an enum, as the SDK's `Literal`."""
    return member.name.lower()


def tensor_type(it: wit.TensorType) -> TensorType:
    return TensorType(case(it.dtype), tuple(it.shape))


def tensor_types(named: list[tuple[str, wit.TensorType]]) -> dict[str, TensorType]:
    return {name: tensor_type(it) for name, it in named}


def tensor(it: wit.Tensor) -> Tensor:
    return Tensor(tuple(it.shape), array(_TYPECODES[type(it.elements)], it.elements.value))


def tensors(named: list[tuple[str, wit.Tensor]]) -> dict[str, Tensor]:
    return {name: tensor(it) for name, it in named}


def sample(it: wit.Sample) -> Sample:
    return Sample(tensors(it.tensors), dict(it.texts), it.name)


def batch(it: wit.Batch) -> Batch:
    return Batch(it.size, tensors(it.tensors), dict(it.texts))


def field(it: wit.Field) -> Field:
    return Field(
        it.name,
        None if it.dtype is None else case(it.dtype),
        tuple(it.shape),
        optional=it.optional,
        padding=it.padding,
        classes=it.classes,
        columns=it.columns,
    )


def description(it: wit.Description) -> Description:
    return Description(it.length, [field(each) for each in it.fields])


def role(it: wit.Role) -> Role:
    training = None if it.training is None else description(it.training)
    return Role(case(it.mode), Key(it.key), training)


def epoch(it: wit.Epoch) -> Epoch:
    return Epoch(it.number, it.dataset_length, it.batch, Key(it.key))


def observation(it: wit.Observation) -> Observation:
    return Observation(it.indices, tensors(it.tensors))


def group(it: wit.Group) -> Group:
    return Group(it.name, it.rate)


def progress(it: wit.Progress) -> Progress:
    return Progress(it.step, it.epoch, it.step_in_epoch, it.steps_in_epoch, it.planned_steps)


def evaluation(it: wit.Evaluation) -> Evaluation:
    figures = [Figure(each.name, each.value, case(each.better)) for each in it.figures]
    return Evaluation(it.step, it.epoch, figures)
