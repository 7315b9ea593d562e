"""The stand-in for a decoder or an encoder-decoder, which transformers' own ``generate`` drives."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ...passes.errors import ConfigError
from ...runtime.optimizer import bypass_optimizer
from .. import generation
from ..pretrained import MODALITIES, Pretrained
from ..stepper import Stepper
from . import caches
from .base import ModelStandIn, refuse_others, stand_in, transformers
from .loops import Loops, current_call
from .stored import Stored

_outputs = transformers.modeling_outputs
_BaseModelOutput: Any = _outputs.BaseModelOutput


def build(stored: Stored, folder: Path) -> Any:
    return stand_in(GeneratorStandIn, stored, folder)


@dataclass
class Encoded(_BaseModelOutput):  # type: ignore[misc]
    """``begun`` is the core's first cache. ``generate`` repeats tensors for each beam, but not a list."""

    begun: list[Tensor] | None = None


def _end_of_own(begun: list[Tensor]) -> int:
    """Where the encoder's part of the core's cache starts. See ``decoders`` for the layout."""
    return next(index for index, x in enumerate(begun) if index and x.dim() != 4)


class Encoder(nn.Module):
    def __init__(self, pretrained: Pretrained, stepper: Stepper) -> None:
        super().__init__()
        self.main_input_name, self._begin = pretrained.model.main_input_name, stepper.begin
        self._sizes, self._size_error = generation.source_sizes(pretrained)
        # Whisper's mask covers the whole recording, and only its generate reads it.
        self.takes_mask = pretrained.model.config.model_type != "whisper"

    def forward(
        self, source: Tensor | None = None, attention_mask: Tensor | None = None, **given: Any
    ) -> Any:
        source = given.pop(self.main_input_name, source)
        refuse_others(given | {"return_dict": None})
        if source is None:
            raise TypeError(f"The encoder needs {self.main_input_name}.")
        if source.size(-1) not in self._sizes:
            raise ValueError(self._size_error.format(source.size(-1)))
        if attention_mask is None or not self.takes_mask:
            attention_mask = torch.ones(source.shape[:2])
        arguments, sources = [source, attention_mask.long()], current_call().sources
        last = sources.get(self)
        begun = last[2:] if last and all(map(torch.equal, last, arguments)) else self._begin(*arguments)
        sources[self] = [*arguments, *begun]
        return Encoded(last_hidden_state=begun[_end_of_own(begun) + 1], begun=begun)


class GeneratorStandIn(Loops, ModelStandIn):
    main_input_name: str

    def __init__(self, stored: Stored, folder: Path, config: Any) -> None:
        super().__init__(stored, folder, config)
        self.generation_config = transformers.GenerationConfig.from_pretrained(folder, local_files_only=True)
        self.generation_config.cache_implementation = None
        with torch.device("meta"):
            layers = self.original_class(config)
        processor = self.feature_extractor or self.processor
        pretrained = Pretrained(stored.name, layers, MODALITIES[self.main_input_name], processor, None, {})
        core = generation.core_of(pretrained, stored.module)
        bypass_optimizer(core)
        stepper = generation.stepper_for(pretrained, core)
        # The model's own generate starts afresh when the rotary frequencies change.
        stepper.short_positions = 0
        # As a child, it would show the core among the stand-in's modules.
        vars(self)["_stepper"] = stepper
        takes_cache = "cache" in inspect.signature(layers.forward).parameters
        self._cache_name = "cache" if takes_cache else "past_key_values"
        if config.is_encoder_decoder:
            self.encoder = Encoder(pretrained, stepper)
        if config.model_type == "whisper":
            # Its generate reads the strides of these layers.
            first = SimpleNamespace(conv1=layers.model.encoder.conv1, conv2=layers.model.encoder.conv2)
            self.model = SimpleNamespace(encoder=first)

    def _outputs(self, given: dict[str, Any]) -> Any:
        decoding = given.pop("decoding", None)
        if decoding and decoding.has_started:
            return decoding.step(given["input_ids"])
        has_encoder = self.config.is_encoder_decoder
        prefix = "decoder_" if has_encoder else ""
        tokens, mask, positions = (
            given.pop(prefix + name, None) for name in ("input_ids", "attention_mask", "position_ids")
        )
        cache = given.pop("cache", given.pop("past_key_values", None))
        keeps_cache, kept = given.pop("use_cache", True) or cache is not None, given.pop("logits_to_keep", 0)
        source = [given.pop(name, None) for name in (self.main_input_name, "attention_mask")]
        encoded: Any = given.pop("encoder_outputs", None) if has_encoder else None
        promise = given.pop("promise", None)
        # generate passes on the tokenizer that it was given for stop strings.
        refuse_others(given | {"tokenizer": None})
        if tokens is None:
            raise TypeError(f"{type(self).__name__} needs {prefix}input_ids.")

        cache = caches.new(has_encoder) if cache is None else cache
        own, cross = caches.parts_of(cache, has_encoder)
        past = own.get_seq_length()
        mask = _whole_mask(mask, tokens, past)
        if positions is not None:
            _check_positions(positions, mask, past, counts_padding=has_encoder)
        held = caches.tensors_in(own)
        if has_encoder:
            encoded = self.encoder(*source) if encoded is None else encoded
            held = self._with_source(held, cross, encoded, source[1])
        held = held or self._stepper.begin(tokens, mask)[1:]
        first = -min(kept, tokens.size(1)) if isinstance(kept, int) else 0
        logits, grown = self._stepper.forward(tokens, mask[:, past:], [mask[:, :past], *held], first, promise)
        caches.store(own, grown[1:], mask.size(1))

        fields = {"logits": logits if isinstance(kept, int) else logits[:, kept]}
        fields |= {self._cache_name: cache} if keeps_cache else {}
        fields |= {"encoder_last_hidden_state": encoded.last_hidden_state} if has_encoder else {}
        outputs = (_outputs.Seq2SeqLMOutput if has_encoder else _outputs.CausalLMOutputWithPast)(**fields)
        # After padding on the right, the next step's positions have yet to be checked.
        if decoding and not past and mask[:, -1].all():
            decoding.start(grown, held[len(grown) - 1 :], outputs)
        return outputs

    def _with_source(self, held: list[Tensor], cross: Any, encoded: Any, mask: Tensor | None) -> list[Tensor]:
        """The decoder's own keys and values, followed by the encoder's part. This fills ``cross``."""
        if not isinstance(encoded, Encoded) or encoded.begun is None:
            raise ConfigError("A quantized model takes only the encoder_outputs of its own get_encoder().")
        begun, states = encoded.begun, encoded.last_hidden_state
        end, beams = _end_of_own(begun), max(1, len(states) // len(begun[0]))

        def repeated(x: Tensor) -> Tensor:
            # The beams of a single prompt share memory.
            return x if beams == 1 else x.unsqueeze(1).expand(-1, beams, *x.shape[1:]).flatten(0, 1)

        if not cross.get_seq_length():
            if states is not begun[end + 1] and not torch.equal(states, repeated(begun[end + 1])):
                raise ConfigError("A quantized model takes encoder_outputs only as its encoder gave them.")
            caches.store(cross, list(map(repeated, begun[end + 2 :])), begun[-1].size(2))
        mask = repeated(begun[end]) if mask is None or not self.encoder.takes_mask else mask.long()
        return [*(held or map(repeated, begun[1:end])), mask, states, *caches.tensors_in(cross)]


def _whole_mask(mask: Tensor | None, tokens: Tensor, past: int) -> Tensor:
    if tokens.dim() != 2 or not tokens.numel():
        raise ValueError("The tokens are a batch of one or more sequences, each of at least one token.")
    shape = (tokens.size(0), past + tokens.size(1))
    if mask is not None and mask.shape != shape:
        raise ConfigError(
            f"The attention mask covers the cached tokens and the new ones, so its shape is {list(shape)}, "
            f"and not {list(mask.shape)}."
        )
    return torch.ones(shape, dtype=torch.long) if mask is None else mask.long()


def _check_positions(positions: Tensor, mask: Tensor, past: int, counts_padding: bool) -> None:
    """Raise unless these are the positions that the core derives for the new tokens."""
    counts = (torch.ones_like(mask) if counts_padding else mask).cumsum(1)[:, past:]
    if ((positions + 1 - counts) * mask[:, past:]).any():
        remedy = (
            "With condition_on_prev_tokens, give Whisper one recording at a time."
            if counts_padding
            else "Leave out position_ids, and pad prompts on the left."
        )
        raise ConfigError(f"A quantized model numbers its positions itself, and these differ. {remedy}")
