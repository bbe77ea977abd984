"""Finds an untrained copy of a trained module, which may be meant to follow it or to stay fixed."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher

import torch
from torch import nn

from ..errors import ConfigError
from .graph import Value, ancestors
from .state import ModelState
from .trace import Trace

# BYOL's and DINO's.
_USUAL_DECAY = 0.996


def check(state: ModelState, trace: Trace, moving: Sequence[str], fixed: Sequence[str]) -> None:
    """Refuses a copy that is in neither of these lists of modules. `trace` is of training."""
    modules = dict(state.model.named_modules(remove_duplicate=False))
    if unknown := [name for name in fixed if not name or name not in modules]:
        raise ConfigError(f"fixed_copies: the model has no submodule `{unknown[0]}`")
    if found := _find(state, trace, moving, fixed):
        averages = [{"of": of, "copy": copy, "decay": _USUAL_DECAY} for copy, of in found.items()]
        raise ConfigError(
            f"{_describe(found)}.\n"
            "  For a moving average, such as a target network, add to `config`:\n"
            f'    "model": {json.dumps({"moving_averages": averages})}\n'
            "  For a fixed teacher or reference, pass:\n"
            f"    fixed_copies={json.dumps([*fixed, *found])}"
        )


def listed(state: ModelState, trace: Trace) -> list[dict[str, object]]:
    """For a capture whose config is yet to be written. The `torch` plugin holds that to them."""
    return [
        {
            "copy": copy,
            "of": of,
            "parameters": [name for name, _ in _form(state.model.get_submodule(copy))],
        }
        for copy, of in _find(state, trace, (), ()).items()
    ]


def _find(
    state: ModelState, trace: Trace, moving: Sequence[str], fixed: Sequence[str]
) -> dict[str, str]:
    """Each other copy, with its original."""
    search = _Search(state, trace, [*moving, *fixed])
    # Any two new norms are equal, so they count only in a model that has a copy.
    has_copy = bool(moving) or any(search.copies("", counts_norms=False))
    return dict(search.copies("", counts_norms=True)) if has_copy else {}


def _describe(found: dict[str, str]) -> str:
    pairs = ", ".join(f"`{copy}` is an untrained copy of `{of}`" for copy, of in found.items())
    return f"{pairs}, and nothing would move {'it' if len(found) == 1 else 'them'}"


def _is_within(name: str, module: str) -> bool:
    return f"{name}.".startswith(f"{module}.")


def _variables(values: Iterable[Value]) -> set[str]:
    return {it.attributes["name"] for it in values if it.op == "variable"}


def _form(module: nn.Module) -> tuple[tuple[str, torch.Size], ...]:
    return tuple((name, it.shape) for name, it in module.named_parameters() if it.numel())


class _Search:
    def __init__(self, state: ModelState, trace: Trace, settled: Sequence[str]) -> None:
        self.model, self.taps = state.model, trace.taps
        self.names = {id(it.tensor): it.name for it in state.entries}
        results = [trace.loss] if trace.loss else trace.outputs.values()
        reached = ancestors(results, stops=lambda it: not it.is_differentiable)
        trained = _variables(it for it in reached if it.is_differentiable)
        # What moves, or is known to be fixed.
        self.explained = (trained | trace.updates.keys()) | {
            entry.name
            for entry in state.entries
            if any(_is_within(name, module) for name in entry.names for module in settled)
        }
        self.trained_by_form = defaultdict(list)
        for name, module in self.model.named_modules():
            if self.parameters(name) & trained:
                self.trained_by_form[_form(module)].append(name)
        self.reads: dict[str, set[str]] = {}

    def parameters(self, name: str) -> set[str]:
        own = self.model.get_submodule(name).parameters()
        return {self.names[id(it)] for it in own if id(it) in self.names}

    def copies(
        self, name: str, counts_norms: bool, is_in_untrained: bool = False
    ) -> Iterator[tuple[str, str]]:
        """The largest at or below that module, each with its original."""
        module, own = self.model.get_submodule(name), self.parameters(name)
        is_untrained = bool(own) and not own & self.explained
        if is_untrained and (alike := self.trained_by_form.get(_form(module))):
            equal = [it for it in alike if _are_equal(module, self.model.get_submodule(it))]
            original = max(equal or alike, key=lambda it: SequenceMatcher(None, name, it).ratio())
            if equal and (counts_norms or any(it.min() < it.max() for it in module.parameters())):
                # The layers of a stack may all begin as copies of one.
                if not (any(map(str.isdigit, name)) and self.are_in_series(name, original)):
                    yield name, original
                return
            if not is_in_untrained and self.is_branch(name, alike):
                yield name, original
                return
        for child, _ in module.named_children():
            yield from self.copies(f"{name}.{child}".lstrip("."), counts_norms, is_untrained)

    def is_branch(self, name: str, alike: Sequence[str]) -> bool:
        """Whether it stands beside those, as a teacher with other weights does by its student."""
        own = list(self.model.get_submodule(name).parameters())
        is_spare = not self.read_by(name) and any(it.requires_grad for it in own)
        return (
            sum(it.dim() > 1 for it in own) > 1
            and not is_spare
            and not any(self.are_in_series(name, it) for it in alike)
        )

    def are_in_series(self, one: str, other: str) -> bool:
        orders = (one, other), (other, one)
        return any(self.parameters(first) & self.read_by(second) for first, second in orders)

    def read_by(self, module: str) -> set[str]:
        """The variables that its results depend on."""
        if module not in self.reads:
            results = (value for name, value in self.taps if _is_within(name, module))
            self.reads[module] = _variables(ancestors(results))
        return self.reads[module]


def _are_equal(copy: nn.Module, original: nn.Module) -> bool:
    pairs = zip(copy.parameters(), original.parameters(), strict=False)
    return all(torch.equal(own, other.to(own)) for own, other in pairs)
