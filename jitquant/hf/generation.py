"""Builds a model's generator from its generation config, and the calls that calibrate its core."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.jit import ScriptModule

from ..passes import flatten, torchscript
from ..passes.bridge.assembler import Slot, SlotRole
from ..passes.errors import ModelError
from ..passes.ir import types
from ..passes.notices import notify
from ..passes.program import manifest
from ..runtime.calls import inference
from ..tracing import Arguments
from .decoders import call_of, opening_of
from .generator import Decoder, EncoderDecoder, Rules
from .inputs import Batch, Batches
from .pretrained import Pretrained

# Settings that change which tokens transformers picks, each with the values at which it does nothing.
_NOT_FOLLOWED: dict[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "sequence_bias": ([],),
    "exponential_decay_length_penalty": (),
}
_CALIBRATED_TOKENS = 24


def generator_for(pretrained: Pretrained, core: ScriptModule) -> ScriptModule:
    """A module with ``forward``, ``prompt``, ``step`` and ``generate``, and the manifest of ``core``."""
    if ignored := _not_followed(pretrained.model.generation_config):
        notify(
            f"{pretrained.name} asks for {', '.join(ignored)}, which the result's generate does not follow."
        )
    program = flatten(_scripted(pretrained, core), opaque=["core"])
    # The input has the name that the tokenizer or processor gives it.
    for method in program.methods.values():
        first, *rest = method.signature.arguments
        if first.name == "source":
            renamed = replace(first, name=pretrained.model.main_input_name)
            method.signature = replace(method.signature, arguments=(renamed, *rest))
    program.state["core"] = replace(program.state["core"], role=SlotRole.PACKED)
    program.state[manifest.ATTRIBUTE] = Slot(getattr(core, manifest.ATTRIBUTE), types.STR)
    program.carried.add(manifest.ATTRIBUTE)
    return program.to_module()


def core_of(pretrained: Pretrained, result: ScriptModule) -> ScriptModule:
    core = getattr(result, "core", None)
    if not isinstance(core, ScriptModule):
        raise ModelError(
            f"{pretrained.name} is a generator, and this result was not made from one with --hf."
        )
    return core


def _not_followed(config: Any) -> list[str]:
    names = [name for name, idle in _NOT_FOLLOWED.items() if getattr(config, name, None) not in (None, *idle)]
    if any(len(word) > 1 for word in config.bad_words_ids or []):
        names.append("bad_words_ids of several tokens")
    return names


def _scripted(pretrained: Pretrained, core: ScriptModule) -> Any:
    cls = EncoderDecoder if pretrained.model.config.is_encoder_decoder else Decoder
    return torchscript.script(cls(core, _rules(pretrained)).eval())


def _rules(pretrained: Pretrained) -> Rules:
    config = pretrained.model.generation_config
    vocabulary = pretrained.model.get_output_embeddings().weight.size(0)

    def tokens(name: str) -> list[int]:
        value = getattr(config, name, None)
        listed = [value] if isinstance(value, int) else value or []
        return [token for token in listed if 0 <= token < vocabulary]

    opening = []
    if pretrained.model.config.is_encoder_decoder:
        if not (start := tokens("decoder_start_token_id") or tokens("bos_token_id")):
            raise ModelError(f"{pretrained.name} has no decoder_start_token_id to generate from.")
        opening = [start, *_speech_opening(config)]
    bad_words = [word[0] for word in config.bad_words_ids or [] if len(word) == 1]
    return Rules(
        opening=opening,
        end_tokens=tokens("eos_token_id"),
        pad_token=[*tokens("pad_token_id"), *tokens("eos_token_id"), 0][0],
        banned=tokens("suppress_tokens") + [word for word in bad_words if word not in tokens("eos_token_id")],
        banned_at_first=tokens("begin_suppress_tokens"),
        forced_at_first=tokens("forced_bos_token_id"),
        forced_at_last=tokens("forced_eos_token_id"),
        repetition_penalty=float(config.repetition_penalty or 1),
        unrepeated_run=config.no_repeat_ngram_size or 0,
        least_length=config.min_length or 0,
        least_new_tokens=config.min_new_tokens or 0,
        most_positions=pretrained.most_positions or sys.maxsize,
    )


def _speech_opening(config: Any) -> list[list[int]]:
    """Whisper goes on with the language that it hears, its task, and a token that asks for no timestamps."""
    opening = []
    if getattr(config, "is_multilingual", False):
        languages, named = config.lang_to_id, getattr(config, "language", None)
        codes = {language.strip("<|>"): token for language, token in languages.items()} | languages
        opening.append([codes[named]] if named in codes else sorted(languages.values()))
        opening.append([config.task_to_id[getattr(config, "task", None) or "transcribe"]])
    if (token := getattr(config, "no_timestamps_token_id", None)) is not None:
        opening.append([token])
    return opening


def calls_for(pretrained: Pretrained, core: ScriptModule, batches: Batches) -> dict[str, Iterable[Arguments]]:
    """Samples for the float ``core``: for each batch, a prompt and then a single step."""
    calls: dict[str, Iterable[Arguments]] = {"forward": _Decoding(pretrained, core, batches)}
    if pretrained.model.config.is_encoder_decoder:
        calls["begin"] = Batches(batches, lambda batch: opening_of(pretrained, batch))
    return calls


class _Decoding:
    """Makes each call when it is needed, as caches are large."""

    def __init__(self, pretrained: Pretrained, core: Any, batches: Batches) -> None:
        self._pretrained, self._core, self._batches = pretrained, core, batches
        self._generator = _scripted(pretrained, core)

    def __len__(self) -> int:
        return 2 * len(self._batches)

    def __iter__(self) -> Iterator[Arguments]:
        for batch in self._batches:
            with inference():
                calls = self._calls(opening_of(self._pretrained, batch))
            yield from calls

    def _calls(self, start: Batch) -> tuple[Arguments, Arguments]:
        cache = self._core.begin(**start)
        tokens = self._tokens(start, cache)
        mask = torch.ones_like(tokens)
        prompt = call_of(tokens, mask, cache, 0)
        logits, grown = self._core(**call_of(tokens, mask, cache, -1))
        token = logits[:, -1:].argmax(2)
        return prompt, call_of(token, torch.ones_like(token), grown + cache[len(grown) :], -1)

    def _tokens(self, start: Batch, cache: list[Tensor]) -> Tensor:
        """The user's text, or what the float model answers to the user's input."""
        if not self._pretrained.model.config.is_encoder_decoder:
            return start["source"]
        opened = self._generator._opened(cache)
        # The last token is left for the step.
        tokens: Tensor = self._generator._continue(opened, _CALIBRATED_TOKENS, 0.0, 0, None)
        return tokens[:, :-1]
