"""Traces a decoder, or an encoder and its decoder, as the two methods that a generator is built on.

    begin(source, attention_mask) -> cache
    forward(tokens, attention_mask, cache, first) -> logits from position ``first`` on, the cache's new start

One graph serves prompts and single steps, so each weight is quantized and stored once. A cache is a list:
the mask of the tokens so far, and each layer's keys and values. An encoder's part follows, and never
changes: its mask, its states, and each layer's cross-attention keys and values. A layer with a sliding
window keeps only the keys and values that a later token can see.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.jit import ScriptModule

from .. import tracing
from ..metrics import thresholds
from ..passes.errors import ModelError, last_line
from ..passes.measure.noise import Noise
from ..runtime.extras import require
from ..tracing import Arguments
from . import generation_config, inputs, rotary, sliding_windows
from .encoders import parameters_of
from .inputs import Batch
from .pretrained import Pretrained

# The lengths of the examples, which differ so that tracing varies each alone.
_PROMPT, _CONTINUATION = 7, 5


def trace_decoder(pretrained: Pretrained) -> ScriptModule:
    # Check the generation config first, so that its errors come before the slow work.
    generation_config.check(pretrained)
    batch = inputs.example_batch(pretrained)
    start = begin_arguments(pretrained, batch)
    try:
        with torch.no_grad():
            methods = _DecoderMethods(pretrained.model, start, has_mask="attention_mask" in batch)
            examples = methods.examples(pretrained.model, start)
    except Exception as error:
        raise ModelError(
            f"{pretrained.name} does not decode from a cache of keys and values alone, as a generator needs "
            f"({last_line(error)})."
        ) from error
    entries = {
        "forward": tracing.EntryPoint(methods.forward, examples, is_lenient=True),
        "begin": tracing.EntryPoint(methods.begin, [start], is_lenient=True),
    }
    return tracing.trace(pretrained.model, entries)


def begin_arguments(pretrained: Pretrained, batch: Batch) -> Batch:
    """The arguments of ``begin``."""
    source = batch[pretrained.model.main_input_name]
    mask = batch.get("attention_mask", torch.ones(source.shape[:2]))
    return {"source": source, "attention_mask": mask.long()}


class _DecoderMethods:
    def __init__(self, model: Any, start: Batch, has_mask: bool) -> None:
        self.transformers = require("transformers", "hf")
        self.has_encoder, self.has_mask = model.config.is_encoder_decoder, has_mask
        self.cache_name = "cache" if "cache" in parameters_of(model) else "past_key_values"
        own, _ = self._first_caches(model, self._encoded(model, {name: x[:1] for name, x in start.items()}))
        if not own:
            raise ValueError("it stored none")
        self.shapes = [(x.size(1), x.size(3)) for x in own]
        self.windows = sliding_windows.sizes_of(model)

    def examples(self, model: Any, start: Batch) -> list[Arguments]:
        """A padded prompt, its continuation and a single step."""
        cache, examples = self.begin(model, start), []
        for length, first in ((_PROMPT, 0), (_CONTINUATION, 0), (1, -1)):
            tokens = torch.arange(3, 3 + 2 * length).view(2, length)
            mask = torch.ones_like(tokens)
            if length == _PROMPT and not self.has_encoder:
                mask[1, :2] = 0
            examples.append(forward_arguments(tokens, mask, cache, first))
            logits, grown = self.forward(model, examples[-1])
            cache = grown + cache[len(grown) :]
        self._check(model, torch.cat([example["tokens"] for example in examples], 1), cache, logits)
        return [*examples, examples[0] | {"first": torch.tensor(-1)}]

    def _check(self, model: Any, tokens: Tensor, cache: list[Tensor], logits: Tensor) -> None:
        """Compare the padded row's last logits with those of one pass, with no cache and no padding."""
        real = tokens[1:, cache[0][1].bool()]
        encoded = [x[1:] for x in cache[1 + len(self.shapes) :][:2]]
        whole = self._decode(
            model, real, torch.ones_like(real), self._as_cache([]), encoded, self._as_cache([])
        )
        if Noise.between(whole[0, -1], logits[1, -1]).sqnr < thresholds.SAME_MODEL:
            raise ValueError("its logits after steps and padding differ from those of one pass")

    def begin(self, model: Any, start: Batch) -> list[Tensor]:
        batch_size = start["source"].size(0)
        cache = [torch.zeros(batch_size, 0, dtype=torch.long)]
        cache += [
            torch.zeros(batch_size, heads, 0, width, dtype=torch.float32) for heads, width in self.shapes
        ]
        if not self.has_encoder:
            return cache
        encoded = self._encoded(model, start)
        with _zero_queries(model.get_decoder(), batch_size):
            return [*cache, *encoded, *self._first_caches(model, encoded)[1]]

    def forward(self, model: Any, given: Arguments) -> tuple[Tensor, list[Tensor]]:
        tokens, cache, end = given["tokens"], given["cache"], 1 + len(self.shapes)
        mask = torch.cat([cache[0], given["attention_mask"]], 1)
        own = self._as_cache(cache[1:end])
        sliding_windows.resume(own, self.windows, cache[0])
        # A generator may keep these in float16.
        cross, first = self._as_cache([x.float() for x in cache[end + 2 :]]), given["first"]
        # The head is often the largest layer by far, so it skips the positions before ``first``.
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][:, first:]):
            logits = self._decode(model, tokens, mask, own, cache[end : end + 2], cross)
        sliding_windows.trim(own, self.windows)
        return logits, [mask, *_tensors_in(own)]

    def _encoded(self, model: Any, start: Batch) -> list[Tensor]:
        """The source's mask, and its states if there is an encoder."""
        mask = start["attention_mask"]
        if not self.has_encoder:
            return [mask]
        masks = {"attention_mask": mask} if self.has_mask else {}
        with _no_fully_masked_rows(self.transformers), rotary.without_state(model):
            return [mask, model.get_encoder()(start["source"], **masks)[0]]

    def _first_caches(self, model: Any, encoded: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The keys and values after one token. Those of the encoder's states are the same for any token."""
        token = torch.ones(encoded[0].size(0), 1, dtype=torch.long)
        own, cross = self._as_cache([]), self._as_cache([])
        self._decode(model, token, token, own, encoded, cross)
        return _tensors_in(own), _tensors_in(cross)

    def _decode(
        self, model: Any, tokens: Tensor, mask: Tensor, own: Any, encoded: list[Tensor], cross: Any
    ) -> Tensor:
        given: Arguments
        if self.has_encoder:
            given = {
                "decoder_input_ids": tokens,
                "decoder_attention_mask": mask,
                "attention_mask": encoded[0] if self.has_mask else None,
                "encoder_outputs": self.transformers.modeling_outputs.BaseModelOutput(encoded[1]),
                self.cache_name: self.transformers.EncoderDecoderCache(own, cross),
            }
        else:
            given = {"input_ids": tokens, "attention_mask": mask, self.cache_name: own}
            if "position_ids" in parameters_of(model):
                # Padding takes up no position.
                given["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, mask.size(1) - tokens.size(1) :]
        present = {name: value for name, value in given.items() if value is not None}
        with _no_fully_masked_rows(self.transformers), rotary.without_state(model):
            logits: Tensor = model(**present, use_cache=True, return_dict=True).logits
        return logits

    def _as_cache(self, tensors: list[Tensor]) -> Any:
        cache = self.transformers.DynamicCache()
        for index, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            cache.update(keys, values, index)
            # update made copies, which the trace does not need.
            cache.layers[index].keys, cache.layers[index].values = keys, values
        return cache


def forward_arguments(tokens: Tensor, mask: Tensor, cache: list[Tensor], first: int) -> Arguments:
    """The arguments of ``forward``."""
    return {"tokens": tokens, "attention_mask": mask, "cache": cache, "first": torch.tensor(first)}


def _tensors_in(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


@contextlib.contextmanager
def _no_fully_masked_rows(transformers: Any) -> Iterator[None]:
    """Unmask each fully masked attention row, as torch before 2.5 gives NaN for it.

    Such a row is padding, so nothing reads its result.
    """
    mask_functions = transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    original = mask_functions["sdpa"]

    def make(*args: Any, **kwargs: Any) -> Tensor | None:
        mask = original(*args, **kwargs)
        return None if mask is None else mask | ~mask.any(-1, keepdim=True)

    mask_functions["sdpa"] = make
    try:
        yield
    finally:
        del mask_functions["sdpa"]


@contextlib.contextmanager
def _zero_queries(decoder: Any, batch_size: Any) -> Iterator[None]:
    """Feed zeros to each attention, whose keys take their shape from its queries, to cut the decoder out."""

    def zeros(hidden: Tensor) -> Tensor:
        return torch.zeros(batch_size, 1, int(hidden.size(-1)), dtype=hidden.dtype)

    def hook(_: Any, args: tuple[Any, ...], kwargs: Arguments) -> tuple[tuple[Any, ...], Arguments]:
        if args:
            return (zeros(args[0]), *args[1:]), kwargs
        return args, {name: zeros(x) if name == "hidden_states" else x for name, x in kwargs.items()}

    with contextlib.ExitStack() as hooks:
        for module in decoder.modules():
            if type(module).__name__.endswith("Attention"):
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield
