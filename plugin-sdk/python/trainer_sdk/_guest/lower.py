"""From the SDK's types to the bindings', checking all that came from the plugin's author."""

from wit_world.imports import types as wit

from ..data import Batch, Description, Field, Sample
from ..tensor import Tensor, TensorType
from ..training import (
    EpochPlan,
    Figure,
    Gradient,
    LossValue,
    Objective,
    Ratio,
    Read,
    Revise,
    Score,
    Stop,
    Term,
)
from .checks import binary, case, each, flag, instance, mismatch, named, number, text, u32, u64


def texts(value: object, what: str) -> list[str]:
    return each(value, text, what)


def tensor_type(it: TensorType) -> wit.TensorType:
    return wit.TensorType(case(it.dtype, wit.Dtype, "a dtype"), each(it.shape, u32, "the sizes"))


def latin1(data: bytes) -> str:
    """Bytes as text. componentize-py 0.25 frees its copy of a text, but never that of bytes."""
    return data.decode("latin-1")


def tensor(value: object, what: str) -> wit.Tensor:
    it = instance(value, Tensor, what)
    it.check()
    match it.dtype:
        case "float32":
            elements = wit.Elements_Float32(it.values.tolist())
        case "int64":
            elements = wit.Elements_Int64(it.values.tolist())
        case "uint8":
            elements = wit.Elements_Latin1(latin1(it.values.tobytes()))
    return wit.Tensor(each(it.shape, u32, "Tensor.shape"), elements)


def sample(value: object, what: str) -> wit.Sample:
    it = instance(value, Sample, what)
    return wit.Sample(
        text(it.name, "Sample.name"),
        named(it.tensors, tensor, "Sample.tensors"),
        named(it.texts, text, "Sample.texts"),
    )


def batch(value: object, what: str) -> wit.Batch:
    it = instance(value, Batch, what)
    return wit.Batch(
        u32(it.size, "Batch.size"),
        named(it.tensors, tensor, "Batch.tensors"),
        named(it.texts, texts, "Batch.texts"),
    )


def _varying_size(value: object, what: str) -> int | None:
    return None if value is None else u32(value, what)


def _field(value: object, what: str) -> wit.Field:
    it = instance(value, Field, what)
    return wit.Field(
        text(it.name, "Field.name"),
        None if it.dtype is None else case(it.dtype, wit.Dtype, f"the dtype of `{it.name}`"),
        each(it.shape, _varying_size, f"the sizes of `{it.name}`"),
        flag(it.optional, f"`optional` of `{it.name}`"),
        number(it.padding, f"the padding of `{it.name}`"),
        texts(it.classes, f"the classes of `{it.name}`"),
        texts(it.columns, f"the columns of `{it.name}`"),
    )


def description(value: object, what: str) -> wit.Description:
    it = instance(value, Description, what)
    return wit.Description(
        u64(it.length, "Description.length"), each(it.fields, _field, "Description.fields")
    )


def _term(value: object, what: str) -> wit.Term:
    it = instance(value, Term, what)
    return wit.Term(
        text(it.name, "Term.name"), number(it.weight, "Term.weight"), text(it.per, "Term.per")
    )


def _ratio(value: object, what: str) -> wit.Ratio:
    it = instance(value, Ratio, what)
    better = case(it.better, wit.Better, "Ratio.better")
    return wit.Ratio(text(it.name, "Ratio.name"), text(it.per, "Ratio.per"), better)


def objective(value: object, form: wit.Form, what: str) -> wit.Objective:
    it = instance(value, Objective, what)
    return wit.Objective(
        form,
        each(it.terms, _term, "Objective.terms"),
        each(it.metrics, _ratio, "Objective.metrics"),
        flag(it.coupled, "Objective.coupled"),
    )


def _gradient(value: object, what: str) -> wit.Gradient:
    it = instance(value, Gradient, what)
    return wit.Gradient(
        text(it.term, "Gradient.term"),
        text(it.output, "Gradient.output"),
        tensor(it.tensor, "Gradient.tensor"),
    )


def loss_value(value: object, what: str) -> wit.LossValue:
    it = instance(value, LossValue, what)
    return wit.LossValue(
        named(it.totals, number, "LossValue.totals"),
        each(it.gradients, _gradient, "LossValue.gradients"),
        named(it.per_sample, tensor, "LossValue.per_sample"),
    )


def figure(value: object, what: str) -> wit.Figure:
    it = instance(value, Figure, what)
    better = case(it.better, wit.Better, "Figure.better")
    return wit.Figure(text(it.name, "Figure.name"), number(it.value, "Figure.value"), better)


def decision(value: object, what: str) -> wit.Decision:
    if isinstance(value, Stop):
        return wit.Decision_Stop()
    return wit.Decision_Rates(each(value, number, what))


def _scoring(it: Score | Read) -> wit.Scoring:
    return wit.Scoring(each(it.indices, u64, "the indices"), texts(it.tensors, "the tensors"))


def request(value: object, what: str) -> wit.Request:
    match value:
        case Score():
            return wit.Request_Score(_scoring(value))
        case Read():
            return wit.Request_Read(_scoring(value))
        case Revise(revision):
            return wit.Request_Revise(binary(revision, "Revise.revision"))
        case EpochPlan(length, distinct, observe):
            plan = wit.EpochPlan(
                u64(length, "EpochPlan.length"),
                flag(distinct, "EpochPlan.distinct"),
                texts(observe, "EpochPlan.observe"),
            )
            return wit.Request_Begin(plan)
    raise mismatch(value, "an EpochPlan, Score, Read or Revise", what)
