"""What a trace must see above the dispatcher: whole functions, custom backwards, and `item`."""

import builtins
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _compiling_state_context
from torch.autograd.function import BackwardCFunction
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from .custom_backward import transposed
from .dispatched import flatten, map_arguments, tensors_in
from .graph import Value
from .ops import FUNCTIONS
from .problems import HOOK, Unsupported, users_line
from .recorder import READS_A_VALUE, Recorder
from .sizes import SYMBOLIC

_length = builtins.len
_Tensor: Any = torch.Tensor
_SHOWING = (_Tensor.tolist, _Tensor.numpy, _Tensor.__array__)
_RANDOM = (functional.dropout, functional.scaled_dot_product_attention)
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_CHOOSING_KERNELS = (functional.linear, functional.batch_norm, functional.dropout)


def _symbolic_length(sized: Any) -> Any:
    """`len` must otherwise give a plain number, which would fix the batch size."""
    return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.dim() else _length(sized)


class Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.is_in_pytorch = False
        self.resolved: set[int] = set()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        decide = torch.SymBool.__bool__

        def decide_and_note(question: torch.SymBool) -> bool:
            # PyTorch takes every size for 2 or more, so it would keep no guard for `size == 1`.
            answer = bool(decide(question))
            if not self.is_in_pytorch:
                self.recorder.sizes.assume(
                    question.node.expr if answer else sympy.Not(question.node.expr)
                )
            return answer

        with ExitStack() as stack:
            contexts: list[AbstractContextManager[Any]] = [
                _compiling_state_context(),
                enable_python_dispatcher(),
                sdpa_kernel(SDPBackend.MATH),
                _without_onednn(),
                patch.object(torch.distributions.Distribution, "_validate_args", False),
                # The engine recomputes by itself.
                patch.object(
                    checkpoint.CheckpointFunction, "apply", lambda run, _, *args: run(*args)
                ),
                patch.object(torch.SymBool, "__bool__", decide_and_note),
                patch.object(builtins, "len", _symbolic_length),
                self.recorder,
                self,
            ]
            for context in contexts:
                stack.enter_context(context)
            yield

    @contextmanager
    def inside(self) -> Iterator[None]:
        was = self.is_in_pytorch, builtins.len
        self.is_in_pytorch, builtins.len = True, _length
        try:
            yield
        finally:
            self.is_in_pytorch, builtins.len = was

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recorder = kwargs or {}, self.recorder
        if func == _Tensor.data.__get__:
            func = _Tensor.detach
        elif getattr(func, "__name__", "") == "__get__":
            return func(*args)
        with self.inside():
            leaves = flatten([args, kwargs])
            for tensor in tensors_in(leaves):
                self.resolve_custom_backward(tensor)
            if func in FUNCTIONS and (func in _RANDOM or not all(map(recorder.is_known, leaves))):
                return self.whole(func, args, kwargs)
            if func in _RECURRENT and isinstance(args[3], bool) and args[4] > 1:
                return self.layer_by_layer(func, *args)
            if func == _Tensor.data.__set__:
                with torch.no_grad():
                    args[0].copy_(args[1])
                return None
            if func in _SHOWING and not recorder.is_known(args[0]):
                recorder.refuse(READS_A_VALUE)
                return self.example_of(func, args[0])
            if func is _Tensor.register_hook:
                recorder.refuse(HOOK)
            if func in (torch.tensor, torch.as_tensor) and isinstance(args[0], SYMBOLIC):
                is_whole = isinstance(args[0], torch.SymInt)
                return torch.full(
                    [],
                    args[0],
                    dtype=kwargs.get("dtype") or (torch.int64 if is_whole else torch.float32),
                )
            return func(*args, **kwargs)

    def layer_by_layer(
        self, func: Any, x: torch.Tensor, state: Any, weights: list[torch.Tensor], *options: Any
    ) -> Any:
        """PyTorch's own decomposition loses the dropout between layers."""
        has_bias, layers, dropout, is_training, is_bidirectional, is_batch_first = options
        x, each, finals = x.transpose(0, 1) if is_batch_first else x, len(weights) // layers, []
        for nth in range(layers):
            x = self.whole(functional.dropout, (x, dropout, is_training), {}) if nth else x
            own = map_arguments(lambda it, nth=nth: it.chunk(layers)[nth], state)  # type: ignore[misc]
            x, *final = func(
                x,
                own,
                weights[nth * each :][:each],
                has_bias,
                1,
                0,
                is_training,
                is_bidirectional,
                False,
            )
            finals.append(final)
        return x.transpose(0, 1) if is_batch_first else x, *map(
            torch.cat, zip(*finals, strict=True)
        )

    def example_of(self, show: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
        shape = [self.recorder.sizes.hint(self.recorder.read(it)) for it in tensor.shape]
        return show(torch.ones(shape, dtype=tensor.dtype))

    def whole(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        with self.unrecorded():
            given = map_arguments(recorder.read, (args, kwargs))
        recorder.is_paused = True
        try:
            with recorder.sizes.suppressed(func in _CHOOSING_KERNELS):
                result = func(*args, **kwargs)
        finally:
            recorder.is_paused = False
        recorder.graph.line = users_line()
        with self.unrecorded(), recorder.noting(result):
            (value,), call = recorder.apply(FUNCTIONS[func], [result], *given)
            tensors = dict(zip(map(id, flatten(given)), flatten([args, kwargs]), strict=True))
            for old, new in call.writes:
                recorder.write(tensors[id(old)], new)
            if not any(result is it for it in tensors.values()):
                recorder.hold(result, value)
        return result

    @staticmethod
    def unrecorded() -> Any:
        return torch.utils._python_dispatch._disable_current_modes()

    def value_of(self, tensor: torch.Tensor) -> Value:
        """For the trace's own use, while it runs."""
        with self.inside(), torch._C.DisableTorchFunction():
            self.resolve_custom_backward(tensor)
            with self.unrecorded(), self.recorder.noting():
                value: Value = self.recorder.read(tensor)
                return value
            return self.recorder.placeholder(tensor)

    def resolve_custom_backward(self, output: torch.Tensor) -> None:
        """Gives the output of a `torch.autograd.Function` that function's gradient."""
        if id(output) in self.resolved or not output.requires_grad:
            return
        context: Any = output.grad_fn
        if not isinstance(context, BackwardCFunction):
            return
        self.resolved.add(id(output))
        recorder = self.recorder
        with torch.no_grad():
            value = self.value_of(output)
        count = len(context._input_metadata)  # type: ignore[attr-defined]
        outputs = [self.tensor_at(context, place) for place in range(count)]
        with self.unrecorded():
            given = [
                it if it is None else recorder.fake(it.shape, it.dtype, recorder.placeholder(it))
                for it in outputs
            ]
            gradients = {
                place: recorder.read(it) for place, it in enumerate(given) if it is not None
            }
        with recorder.noting():
            for source, result in self.run_backward(context, given):
                with torch.enable_grad():
                    argument = self.value_of(source)
                nth = list(gradients).index(output.output_nr)
                surrogate = transposed(self.value_of(result), [*gradients.values()], nth, argument)
                value = value + (surrogate - surrogate.detach()) if surrogate else value
        recorder.hold(output, value)

    def run_backward(
        self, context: Any, gradients: list[torch.Tensor | None]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each input with its gradient."""
        with torch.no_grad():
            results = context.apply(*gradients)
        results = results if isinstance(results, tuple) else (results,)
        wanted = [
            it
            for it, is_needed in zip(results, context.needs_input_grad, strict=False)
            if is_needed
        ]
        edges = [edge for edge in context.next_functions if edge[0] is not None]
        for result, edge in zip(wanted, edges, strict=True):
            if result is not None:
                source = getattr(edge[0], "variable", None)
                if (source := self.tensor_at(*edge) if source is None else source) is None:
                    raise Unsupported(
                        "an input of a custom `autograd.Function` has been changed in place"
                    )
                yield source, result

    def tensor_at(self, node: Any, place: int) -> torch.Tensor | None:
        tensors = [tensor for tensor, _ in self.recorder.aliases.values() if tensor.requires_grad]
        return next(
            (it for it in reversed(tensors) if it.output_nr == place and it.grad_fn is node), None
        )


@contextmanager
def _without_onednn() -> Iterator[None]:
    """It would take a recurrent layer whole."""
    was = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was)
