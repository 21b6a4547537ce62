"""Contexts that keep state on the device, and the prompts of a decoder."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from truexec import _native, _tensors

Prompts = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]] | Mapping[str, Any] | Any


class StatefulContext:
    """A context whose runs go on from each other. `Engine.stateful_context` makes one."""

    def __init__(self, native: _native.StatefulContext):
        self._native = native

    @property
    def pairs(self) -> dict[str, str]:
        """Each input that is state, with the output that feeds it."""
        return self._native.pairs()

    @property
    def cached(self) -> int:
        """The positions that the caches hold."""
        return self._native.cached()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """One inference on host arrays. Neither the inputs nor the outputs have the states."""
        return _tensors.to_numpy(self._native.run(_tensors.borrow(inputs)))

    def state(self, name: str) -> Any:
        """A copy of what the input `name` holds for the next run."""
        return _tensors.to_numpy(self._native.state(name))[name]

    def reset(self) -> None:
        """Empties the caches and zeroes the other states. The batch may then change."""
        self._native.reset()


def is_text(prompts: Prompts) -> bool:
    """Whether `prompts` are one text or several."""
    return isinstance(prompts, str) or (
        isinstance(prompts, Sequence) and any(isinstance(p, str) for p in prompts)
    )


def to_ids(prompts: Prompts, tokenizer: _native.Tokenizer | None) -> list[list[int]]:
    """The ids of each prompt."""
    rows: Any = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if is_text(rows):
        if tokenizer is None:
            raise _native.OptionError("text needs a tokenizer; give tokenizer='tokenizer.json'")
        return [tokenizer.encode(text) for text in ([rows] if isinstance(rows, str) else rows)]
    return [list(row) for row in ([rows] if all(isinstance(row, Integral) for row in rows) else rows)]
