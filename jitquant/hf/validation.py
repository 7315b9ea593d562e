"""Judges a generator by its logits over several steps, and checks the file that users will call."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.jit import ScriptModule

from ..metrics import thresholds
from ..passes.errors import PLEASE_REPORT, VerificationError, last_line
from ..passes.measure.noise import Noise
from ..runtime.calls import Call, inference
from ..runtime.feeding import ValidatedSamples
from ..runtime.validation_set import SAMPLES, spread
from . import generation, rotary
from .decoders import begin_arguments, forward_arguments
from .inputs import Batch, Batches
from .pretrained import Pretrained

_STEPS = 4
_FEW_TOKENS, _FEW_LOGITS = 64, 32
_WRITTEN_SAMPLES, _WRITTEN_TOKENS = 2, 16


@dataclass(frozen=True)
class Rollout(Call):
    """The core on its own cache: ``begin`` on the arguments, and then ``forward`` on each of ``pieces``.

    The tokens are fixed beforehand, so that one other choice does not make all later logits differ. Logits
    count from position ``first`` of each piece.
    """

    pieces: tuple[Tensor, ...]
    first: int = 0

    def shortened(self) -> "Rollout":
        prompt, *steps = self.pieces
        return replace(self, pieces=(prompt[:, :_FEW_TOKENS], *steps[:1]), first=-_FEW_LOGITS)

    def invoke(self, model: Any) -> dict[str, Tensor]:
        cache, logits = model.begin(**self.kwargs), []
        for tokens in self.pieces:
            own, grown = model(**forward_arguments(tokens, torch.ones_like(tokens), cache, self.first))
            cache = grown + cache[len(grown) :]
            logits.append(own)
        return {"logits": torch.cat(logits, 1)}


def calibration_for(pretrained: Pretrained, core: ScriptModule, batches: Batches) -> ValidatedSamples:
    """The calls that calibrate the float ``core``, with the rollouts that its result is judged on."""
    decoding = generation.DecoderCalls(pretrained, core, batches)
    samples: dict[str, Iterable[Any]] = {"forward": decoding}
    if pretrained.model.config.is_encoder_decoder:
        samples["begin"] = Batches(batches, lambda batch: begin_arguments(pretrained, batch))

    def rollouts() -> list[Call]:
        chosen = [
            call.args[0]
            for call in spread((Call("", (index,), {}) for index in range(len(batches))), SAMPLES)
        ]
        return [_rollout(pretrained, batches[index], decoding.tokens(index)) for index in chosen]

    return ValidatedSamples(samples, decoding.calibrate, rollouts)


def _rollout(pretrained: Pretrained, batch: Batch, tokens: Tensor) -> Rollout:
    """The last few tokens are fed one at a time."""
    steps = min(_STEPS, tokens.size(1) - 1)
    pieces = tokens.split([tokens.size(1) - steps, *[1] * steps], 1)
    return Rollout("forward", (), begin_arguments(pretrained, batch), tuple(pieces))


def check_written(pretrained: Pretrained, batches: Iterable[Batch], written: ScriptModule) -> None:
    """Raise unless the methods that users call give the logits of the core, which has been validated."""
    core = generation.core_of(pretrained, written)
    # Where rotary frequencies change, the generator rightly computes its cache again, and the core does not.
    limits = (_WRITTEN_TOKENS, pretrained.most_positions, rotary.short_positions(pretrained.model))
    first = list(itertools.islice(batches, _WRITTEN_SAMPLES))
    decoding = generation.DecoderCalls(pretrained, core, Batches(first, lambda batch: batch))
    for index, batch in enumerate(first):
        rollout = _rollout(pretrained, batch, decoding.tokens(index)[:, : min(filter(None, limits))])
        expected = rollout.on(core)["logits"]
        try:
            with inference():
                found = _logits_by_method(pretrained, written, rollout)
        except (RuntimeError, IndexError, torch.jit.Error) as error:
            raise VerificationError(f"The generator raises: {last_line(error)} {PLEASE_REPORT}") from error
        for method, logits in found.items():
            error_db = Noise.between(expected[:, -logits.size(1) :], logits).sqnr
            if error_db < thresholds.USABLE.sqnr:
                raise VerificationError(
                    f"The generator's {method} has {error_db:.1f} dB against its own core. {PLEASE_REPORT}"
                )


def _logits_by_method(pretrained: Pretrained, written: Any, rollout: Rollout) -> dict[str, Tensor]:
    """The logits at the last positions of the rollout."""
    first, *later = rollout.pieces

    def arguments(pieces: Sequence[Tensor]) -> tuple[Tensor, ...]:
        tokens = torch.cat(list(pieces), 1)
        if pretrained.model.config.is_encoder_decoder:
            return rollout.kwargs["source"], rollout.kwargs["attention_mask"], tokens
        return tokens, torch.ones_like(tokens)

    written.generate(*arguments([first])[:2], max_new_tokens=max(1, len(later)))
    logits, cache = written.prompt(*arguments([first]))
    stepped = [logits]
    for token in later:
        logits, cache = written.step(token[:, 0], cache)
        stepped.append(logits)
    return {"forward": written(*arguments(rollout.pieces))["logits"], "step": torch.stack(stepped, 1)}
