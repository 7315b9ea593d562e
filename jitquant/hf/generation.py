"""Builds a model's generator from its generation config, and the calls that calibrate its core."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.jit import ScriptModule
from tqdm.auto import trange

from ..passes import Program, flatten, torchscript
from ..passes.bridge.assembler import Slot, SlotRole
from ..passes.errors import ModelError
from ..passes.ir import types
from ..passes.ir.graph import GET_STATE
from ..passes.ir.signatures import Argument
from ..passes.program import manifest
from ..passes.simplify.freeze import freeze
from ..passes.targets.turbo import caches
from ..runtime.calls import inference
from ..tracing import Arguments
from . import generation_config, rotary, sliding_windows
from .decoders import begin_arguments, forward_arguments
from .generation_config import ARGUMENTS, Settings
from .generator import Decoder, EncoderDecoder, Length, Parts
from .inputs import Batches
from .pretrained import Pretrained
from .prompt_lookup import PromptLookup
from .sampling import Sampling
from .search import BeamSearch, GreedySearch
from .stepper import Stepper

_CALIBRATED_TOKENS = 24
# The head is often the largest layer, so calibration runs it only on the last positions of a prompt.
_CALIBRATED_LOGITS = 32
_DEFAULT_NEW_TOKENS = 32
# A prompt is read this many tokens at a time.
_CHUNK = 512


def generator_for(pretrained: Pretrained, core: ScriptModule) -> ScriptModule:
    """A module with ``forward``, ``prompt``, ``step`` and ``generate``, and the manifest of ``core``."""
    program = flatten(torchscript.script(eager_generator(pretrained, core).eval()), opaque=["core"])
    _hold_core_once(program)
    # With the settings as constants, only the code that this model needs is left.
    freeze(program)
    settings = Settings(pretrained)

    def adapted(argument: Argument) -> Argument:
        if argument.name == "source":
            # The input has the name that the tokenizer or processor gives it.
            return replace(argument, name=pretrained.model.main_input_name)
        if argument.name in ARGUMENTS and argument.name in settings:
            return replace(argument, default=ARGUMENTS[argument.name](settings[argument.name]))
        return argument

    for method in program.methods.values():
        arguments = tuple(map(adapted, method.signature.arguments))
        method.signature = replace(method.signature, arguments=arguments)
    program.state[manifest.ATTRIBUTE] = Slot(getattr(core, manifest.ATTRIBUTE), types.STR)
    program.carried.add(manifest.ATTRIBUTE)
    return program.to_module()


def _hold_core_once(program: Program) -> None:
    """Several parts of a generator hold the core. Make each read the one attribute ``core``."""
    for node in program.walk():
        if node.kind == GET_STATE and node.attrs["path"].endswith(".core"):
            program.state["core"] = replace(program.state[node.attrs["path"]], role=SlotRole.PACKED)
            node.attrs = {"path": "core"}


def core_of(pretrained: Pretrained, result: ScriptModule) -> ScriptModule:
    core = getattr(result, "core", None)
    if not isinstance(core, ScriptModule):
        raise ModelError(
            f"{pretrained.name} is a generator, and this result was not made from one with --hf."
        )
    return core


def stepper_for(pretrained: Pretrained, core: ScriptModule) -> Stepper:
    model = pretrained.model
    limits = _max_positions(pretrained), rotary.short_positions(model)
    chunk = 0 if rotary.depends_on_length(model) else _CHUNK
    return Stepper(core, *limits, chunk=chunk, reads_float16=_has_float16_cache(core))


def eager_generator(pretrained: Pretrained, core: ScriptModule) -> Any:
    """The generator as a Python module, which ``generator_for`` compiles."""
    settings, model = Settings(pretrained), pretrained.model
    ends, pad = settings.tokens("eos_token_id"), settings.tokens("pad_token_id")
    stepper = stepper_for(pretrained, core)
    lookup = None
    # A sliding window has dropped the keys that would be needed again after a wrong proposal.
    if stepper.reads_float16 and stepper.chunk and not sliding_windows.sizes_of(model):
        has_text = model.config.is_encoder_decoder and model.main_input_name == "input_ids"
        lookup = PromptLookup(stepper.max_positions, searches_source=has_text)
    shared = stepper, generation_config.processors(pretrained), generation_config.sampler(settings), pad
    beam = None
    if settings["num_beams"]:
        beam = BeamSearch(
            *shared,
            length_penalty=settings.get("length_penalty", 1.0),
            early_stopping=settings.get("early_stopping", False),
            renormalizes=bool(settings["renormalize_logits"]),
            samples=model.config.model_type != "whisper",
        )
    parts = Parts(GreedySearch(*shared, lookup), beam, _length(pretrained, settings), ends)
    if model.config.is_encoder_decoder:
        return EncoderDecoder(parts, generation_config.decoder_prefix(pretrained), *source_sizes(pretrained))
    # An end token in a prompt may be a part of its text.
    return Decoder(parts, masked_token=pad[0] if pad and pad[0] not in ends else -1)


def _has_float16_cache(core: ScriptModule) -> bool:
    graph: Any = core.graph
    flags = [node.namedInput("may_narrow") for node in graph.findAllNodes(caches.APPEND_IN_PLACE, True)]
    flags += [
        node.namedInput("is_quantized_next") for node in graph.findAllNodes(caches.CACHED_ATTENTION, True)
    ]
    has_appends = bool(flags or graph.findAllNodes(caches.DECODER_LAYERS, True))
    return has_appends and all(flag.toIValue() for flag in flags)


def _length(pretrained: Pretrained, settings: Settings) -> Length:
    if settings["max_new_tokens"] or not settings["max_length"]:
        return Length(settings["max_new_tokens"] or _DEFAULT_NEW_TOKENS, max_length=0)
    max_length = settings["max_length"]
    if pretrained.model.config.model_type == "whisper":
        # Whisper's decoder prefix does not count towards that length.
        max_length += generation_config.decoder_prefix(pretrained).length
        max_length = min(max_length, _max_positions(pretrained))
    return Length(0, max_length)


def _max_positions(pretrained: Pretrained) -> int:
    """The size of the decoder's position embedding, or 0 if it has none."""
    config = pretrained.model.config.get_text_config(decoder=True)
    return 0 if _is_rotary(config) else pretrained.most_positions or 0


def _is_rotary(config: Any) -> bool:
    return bool(getattr(config, "rope_parameters", None))


def source_sizes(pretrained: Pretrained) -> tuple[range, str]:
    """The sizes that the last axis of the encoder's input may have, and the error for any other."""
    model = pretrained.model
    config = model.get_encoder().config
    if config.model_type == "whisper":
        frames, seconds = pretrained.processor.nb_max_frames, pretrained.processor.chunk_length
        return range(frames, frames + 1), (
            f"This model hears {frames} frames, which are {seconds} seconds, and it was given {{}}. Pad a "
            "shorter recording, and split a longer one."
        )
    limit = getattr(config, "max_position_embeddings", None)
    if limit and model.main_input_name == "input_ids" and not _is_rotary(config):
        return range(limit + 1), f"This model's encoder has {limit} positions, and it was given {{}} tokens."
    return range(sys.maxsize), ""


class DecoderCalls:
    """The calls that calibrate the float ``core``: for each batch, a prompt and then a single step.

    Each call is built when it is needed, as caches are large.
    """

    def __init__(self, pretrained: Pretrained, core: Any, batches: Batches) -> None:
        self._pretrained, self._core, self._batches = pretrained, core, batches
        self._has_encoder = pretrained.model.config.is_encoder_decoder
        self._generator = eager_generator(pretrained, core)
        self._generated: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return 2 * len(self._batches)

    def __iter__(self) -> Iterator[Arguments]:
        for index in range(len(self._batches)):
            with inference():
                calls = self._calls(index, self._core, first=0)
            yield from calls

    def calibrate(self, prepared: Any, progress: bool) -> None:
        """Make the calls on a prepared core, whose own outputs serve as the cache."""
        disable = None if progress else True
        for index in trange(len(self._batches), desc="calibrating", leave=False, disable=disable):
            _, step = self._calls(index, prepared, first=-_CALIBRATED_LOGITS)
            # A step adds only one row to the statistics, so one is enough to show its shapes.
            if index == 0:
                prepared(**step)

    def tokens(self, index: int, cache: list[Tensor] | None = None) -> Tensor:
        """The user's text, or what the float model answers to the user's input."""
        if index in self._generated:
            return self._generated[index]
        start = begin_arguments(self._pretrained, self._batches[index])
        if not self._has_encoder:
            return start["source"]
        with inference():
            prefix = self._generator._start(cache or self._core.begin(**start), None)
            room = (_max_positions(self._pretrained) or sys.maxsize) - prefix.tokens.size(1)
            count, greedy = min(_CALIBRATED_TOKENS, room), Sampling(0.0, 0, 1.0, 0.0)
            penalty = float(Settings(self._pretrained)["repetition_penalty"] or 1)
            tokens = self._generator._search(start["source"], prefix, count, None, greedy, 1, penalty, False)
            # The last token is left for the step.
            self._generated[index] = tokens[:, :-1]
        return self._generated[index]

    def _calls(self, index: int, core: Any, first: int) -> tuple[Arguments, Arguments]:
        """The prompt, which this runs on ``core``, and the step that follows it."""
        start = begin_arguments(self._pretrained, self._batches[index])
        cache = (core if self._has_encoder else self._core).begin(**start)
        tokens = self.tokens(index, cache)
        prompt = forward_arguments(tokens, torch.ones_like(tokens), cache, first)
        logits, grown = core(**prompt)
        token = logits[:, -1:].argmax(2)
        return prompt, forward_arguments(token, torch.ones_like(token), grown + cache[len(grown) :], -1)
