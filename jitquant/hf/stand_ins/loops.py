"""Hooks into transformers' ``generate``, so that the core does only what each of its loops needs."""

import functools
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...passes.errors import ConfigError
from ..stepper import Promise, Stepper
from . import caches
from .base import transformers
from .decoding import Decoding


@dataclass
class Call:
    """What one call of ``generate`` keeps.

    ``sources`` has each encoder's last source and mask, and what ``begin`` gave for them. Whisper asks for a
    window again to detect the language or silence, and for each temperature.
    """

    has_callers_cache: bool = False
    sources: dict[nn.Module, list[Tensor]] = field(default_factory=dict)
    decoding: Decoding | None = None


_CALL: ContextVar[Call] = ContextVar("call")


def current_call() -> Call:
    return _CALL.get(None) or Call(has_callers_cache=True)


class Loops:
    """Comes before the library's class among the bases. It hands ``promise`` and ``decoding`` to forward."""

    original_class: Any
    _stepper: Stepper
    _cache_name: str

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The original's ``generate``, with all its arguments but those that need the inner layers."""
        if kwargs.get("return_token_timestamps"):
            raise ConfigError(
                "A quantized model gives no attention weights, so it cannot time words. Pass "
                "return_timestamps=True for the times of segments."
            )
        if kwargs.get("cache_implementation") not in (None, "dynamic"):
            raise ConfigError("A quantized model has its own cache. Leave out cache_implementation.")
        token = _CALL.set(Call(has_callers_cache=kwargs.get(self._cache_name) is not None))
        try:
            return super().generate(*args, **kwargs)  # type: ignore[misc]
        finally:
            _CALL.reset(token)

    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' loop without beams."""
        config, criteria = kwargs["generation_config"], kwargs["stopping_criteria"]
        promise = Promise(_needed_logits(config, kwargs["logits_processor"]), None)
        decoding = self._begin_loop(config, promise)
        # Without an end token, transformers goes on extending a sequence that has stopped.
        if decoding and any(hasattr(each, "eos_token_id") for each in criteria):
            kwargs["stopping_criteria"] = _DroppingCriteria(criteria, decoding)
        return super()._sample(*args, **kwargs, promise=promise, decoding=decoding)  # type: ignore[misc]

    def _beam_search(self, *args: Any, **kwargs: Any) -> Any:
        promise = Promise(0, None)
        decoding = self._begin_loop(kwargs["generation_config"], promise)
        return super()._beam_search(*args, **kwargs, promise=promise, decoding=decoding)  # type: ignore[misc]

    def _begin_loop(self, config: Any, promise: Promise) -> Decoding | None:
        call = current_call()
        is_hidden = not (call.has_callers_cache or config.return_dict_in_generate)
        # Some models change their inputs between steps, as Phi-3 does.
        has_plain_steps = all(
            getattr(self.original_class, name) is getattr(transformers.GenerationMixin, name)
            for name in ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
        )
        is_plain = has_plain_steps and config.use_cache and not config.prefill_chunk_size
        call.decoding = Decoding(self._stepper, promise) if is_hidden and is_plain else None
        return call.decoding

    @functools.wraps(transformers.GenerationMixin.prepare_inputs_for_generation)
    def prepare_inputs_for_generation(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        decoding = kwargs.get("decoding")
        if decoding and decoding.has_started:
            return {"input_ids": input_ids[:, -1:], "decoding": decoding}
        return super().prepare_inputs_for_generation(input_ids, *args, **kwargs)  # type: ignore[misc]

    def _beam_search_has_unfinished_sequences(self, *args: Any) -> Any:
        """transformers asks this of the whole batch. Asked of each prompt, it tells which have ended."""
        goes_on = super()._beam_search_has_unfinished_sequences  # type: ignore[misc]
        decoding, (*states, early_stopping) = current_call().decoding, args
        if decoding and decoding.has_started and len(states[0]) > 1:
            prompts = zip(*(x.split(1) for x in states), strict=True)
            is_open = torch.stack([goes_on(*own, early_stopping) for own in prompts])
            decoding.drop(~is_open.repeat_interleave(decoding.batch // len(is_open)))
        return goes_on(*args)

    def _reorder_cache(self, cache: Any, rows: Tensor) -> Any:
        decoding = current_call().decoding
        if decoding and decoding.has_started:
            decoding.reorder(rows.long())
            return cache
        # The encoder's part is the same for all beams of a prompt.
        own = getattr(cache, "self_attention_cache", cache)
        # The core's cache starts with its mask, which transformers keeps for itself.
        _, *selected = self._stepper.select([torch.empty(len(rows), 0), *caches.tensors_in(own)], rows.long())
        caches.store(own, selected, own.get_seq_length())
        return cache


class _DroppingCriteria(transformers.StoppingCriteriaList):  # type: ignore[misc,name-defined]
    """Tells a ``Decoding`` which sequences have ended."""

    def __init__(self, criteria: list[Any], decoding: Decoding) -> None:
        super().__init__(criteria)
        self.decoding = decoding

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        has_ended: Tensor = super().__call__(*args, **kwargs)
        if self.decoding.has_started and self.decoding.batch > 1:
            self.decoding.drop(has_ended)
        return has_ended


def _needed_logits(config: Any, processors: list[Any]) -> int:
    """How many of the highest logits decide the next token, or 0 if any may matter."""
    if config.output_scores or config.output_logits:
        return 0
    others = [each for each in processors if type(each) is not transformers.TemperatureLogitsWarper]
    if not others:
        return 0 if config.do_sample else 1
    return int(others[0].top_k) if type(others[0]) is transformers.TopKLogitsWarper else 0
