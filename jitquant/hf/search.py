"""The loops that extend sequences until they end.

Each loop calls the decoder in one place, as TorchScript inlines a copy of it at each call.
"""

import math
from typing import Final, NamedTuple

import torch
from torch import Tensor, nn

from .logits_processors import Chain, Context, for_rows
from .prompt_lookup import PromptLookup, Proposal, adjusted_trust, no_proposal, with_proposal
from .sampling import Sampler, Sampling
from .stepper import Promise, Stepper


class Start(NamedTuple):
    """``tokens`` are negative where padded. The decoder has yet to read ``unread``, under its ``mask``."""

    tokens: Tensor
    unread: Tensor
    mask: Tensor
    cache: list[Tensor]


class _DecodingLoop(nn.Module):
    """``pad_token`` holds one token or none. Without one, padding is the first end token."""

    def __init__(self, stepper: Stepper, processors: Chain, sampler: Sampler, pad_token: list[int]) -> None:
        super().__init__()
        self.stepper, self.processors, self.sampler = stepper, processors, sampler
        self.pad_token = torch.tensor(pad_token, dtype=torch.long)

    def _scores(self, logits: Tensor, tokens: Tensor, context: Context) -> Tensor:
        scores: Tensor = self.processors(logits, tokens, context)
        if bool(scores.amax().isnan()):
            raise ValueError("The scores of the next token hold NaN. Check the input for NaN.")
        return scores

    def _padding(self, context: Context) -> Tensor:
        return torch.cat([self.pad_token, context.end_tokens, self.pad_token.new_zeros(1)])[0]


class GreedySearch(_DecodingLoop):
    """Takes the likeliest token at each step, or draws one. A sequence that has ended is not read."""

    def __init__(
        self,
        stepper: Stepper,
        processors: Chain,
        sampler: Sampler,
        pad_token: list[int],
        lookup: PromptLookup | None,
    ) -> None:
        super().__init__(stepper, processors, sampler, pad_token)
        self.lookup = lookup

    def forward(self, start: Start, context: Context, sampling: Sampling, may_look_up: bool) -> Tensor:
        tokens, unread, mask, cache = start
        batch = tokens.size(0)
        has_ended, rows = torch.zeros(batch, dtype=torch.bool), torch.arange(batch)
        proposal, trust = no_proposal(), 0
        while tokens.size(1) < context.max_length and rows.size(0) > 0:
            promise = self._promise(tokens, proposal, context, sampling)
            logits, grown = self.stepper(unread, mask, cache, -1 - proposal.to_verify, promise)
            length = tokens.size(1)
            tokens, has_ended = self._extended(tokens, has_ended, rows, logits, proposal, context, sampling)
            unread = tokens[:, -1:].index_select(0, rows)
            if self.lookup is not None:
                if may_look_up and batch == 1:
                    trust = adjusted_trust(trust, proposal, int(tokens[0, length]))
                    grown = self.lookup.without_last(grown, length + logits.size(1) - tokens.size(1))
                    proposal = self.lookup(tokens, context, trust, grown)
                    unread = with_proposal(unread, proposal)
            fixed, kept = cache[len(grown) :], self.stepper.needed(~has_ended.index_select(0, rows))
            if kept.size(0) < rows.size(0):
                rows, unread = rows[kept], unread[kept]
                grown, fixed = self.stepper.select(grown, kept), [x.index_select(0, kept) for x in fixed]
            cache, mask = grown + fixed, torch.ones_like(unread)
        return tokens

    def _promise(self, tokens: Tensor, proposal: Proposal, context: Context, sampling: Sampling) -> Promise:
        """The best logits are enough if a token is chosen among them, and no processor can raise another."""
        best = 1 if sampling.temperature == 0 else sampling.top_k
        lowered = self.processors.lowered(with_proposal(tokens.reshape(1, -1), proposal)[0], context)
        return Promise(0 if lowered is None else best, lowered)

    def _extended(
        self,
        tokens: Tensor,
        has_ended: Tensor,
        rows: Tensor,
        logits: Tensor,
        proposal: Proposal,
        context: Context,
        sampling: Sampling,
    ) -> tuple[Tensor, Tensor]:
        """Append a token for each position of the logits, up to the first that is not the proposed one."""
        for position in range(logits.size(1)):
            scores = self._scores(logits[:, position], tokens.index_select(0, rows), for_rows(context, rows))
            chosen = self._chosen(scores, rows, tokens.size(0), sampling)
            token = torch.where(has_ended, self._padding(context), chosen)
            has_ended = has_ended | torch.isin(token, context.end_tokens)
            tokens = torch.cat([tokens, token.unsqueeze(1)], 1)
            if position == proposal.to_verify or bool(has_ended) or int(token) != proposal.tokens[position]:
                break
        return tokens, has_ended

    def _chosen(self, scores: Tensor, rows: Tensor, batch: int, sampling: Sampling) -> Tensor:
        """A token for each sequence of the batch, from the scores of those at ``rows``."""
        if sampling.temperature == 0:
            return _spread(scores.argmax(1), rows, batch, 0.0)
        # Less their greatest, the scores cannot overflow at a low temperature.
        scores = self.sampler(scores - scores.amax(1, keepdim=True), sampling, 1)
        # Each sequence keeps its row, so that a seed draws what it does in transformers.
        return torch.multinomial(_spread(scores.softmax(1), rows, batch, 1.0), 1).squeeze(1)


class _Finished(NamedTuple):
    """For each prompt, the falling scores of its best finished sequences, and the very best of them."""

    scores: Tensor
    tokens: Tensor
    length: Tensor


class BeamSearch(_DecodingLoop):
    """Extends the likeliest ``beams`` sequences of each prompt, and gives the best one that finished.

    Unless it ``samples``, a call with a temperature uses ``GreedySearch``, as Whisper does.
    """

    # The score of an empty beam. It is finite, so that such a beam ranks above a banned token.
    EMPTY: Final[float] = -1e9

    def __init__(
        self,
        stepper: Stepper,
        processors: Chain,
        sampler: Sampler,
        pad_token: list[int],
        length_penalty: float,
        early_stopping: bool | str,
        renormalizes: bool,
        samples: bool,
    ) -> None:
        # Here transformers takes a pad token of 0 for none.
        super().__init__(stepper, processors, sampler, [token for token in pad_token if token])
        self.length_penalty, self.renormalizes, self.samples = float(length_penalty), renormalizes, samples
        self.stops_when_full = early_stopping is True
        self.hopes_for_length = early_stopping == "never" and length_penalty > 0

    def forward(self, start: Start, context: Context, sampling: Sampling, beams: int) -> Tensor:
        batch, padding = start.tokens.size(0), self._padding(context)
        empty = torch.full([batch, beams], self.EMPTY, dtype=torch.float32)
        finished = _Finished(
            empty, start.tokens, torch.full([batch], context.prompt_length, dtype=torch.long)
        )
        # At first a prompt's beams are all the same, so only one counts.
        running = empty.masked_fill(torch.arange(beams) == 0, 0.0)
        is_open = torch.ones(batch, dtype=torch.bool)

        rows = torch.arange(batch).repeat_interleave(beams)
        tokens, unread, mask = start.tokens[rows], start.unread[rows], start.mask[rows]
        # The beams of one prompt share the memory of an encoder's part, which then stays in the CPU's cache.
        cache = [x.expand([beams] + list(x.shape[1:])) if batch == 1 else x[rows] for x in start.cache]
        # The cache holds only the beams at these rows, whose prompts are open.
        context, held = for_rows(context, rows), torch.arange(batch * beams)
        while tokens.size(1) < context.max_length and bool(is_open.any()):
            logits, grown = self.stepper(unread, mask, cache, -1, Promise(0, None))
            scores = self._scores(
                _spread(logits[:, -1].log_softmax(1), held, batch * beams, 0.0), tokens, context
            )
            scores, places = self._candidates(scores, running, context, sampling)
            rows = torch.div(places, logits.size(2), rounding_mode="floor")
            rows = rows + torch.arange(batch).unsqueeze(1) * beams
            candidates = torch.cat([tokens[rows], (places % logits.size(2)).unsqueeze(2)], 2)
            ends = torch.isin(candidates[:, :, -1], context.end_tokens)
            ends = torch.ones_like(ends) if candidates.size(2) == context.max_length else ends

            count = candidates.size(2) - context.prompt_length
            is_entered = ends[:, :beams] & is_open.unsqueeze(1)
            final = (scores[:, :beams] / count**self.length_penalty).masked_fill(~is_entered, -math.inf)
            finished = _entered(finished, final, candidates, padding)

            running, kept = torch.where(ends, scores + self.EMPTY, scores).topk(beams, 1)
            is_open = is_open & self._may_improve(finished.scores[:, -1], running[:, 0], count, context)
            tokens, rows = _picked(candidates, kept).flatten(0, 1), rows.gather(1, kept).flatten()
            # An encoder's part of the cache is the same for all beams of a prompt.
            fixed = cache[len(grown) :]
            grown = self.stepper.reorder(grown, torch.searchsorted(held, rows[held]), count - 1)
            kept = self.stepper.needed(is_open.repeat_interleave(beams)[held])
            if 0 < kept.size(0) < held.size(0):
                held = held[kept]
                grown, fixed = self.stepper.select(grown, kept), [x.index_select(0, kept) for x in fixed]
            unread = tokens[:, -1:].index_select(0, held)
            cache, mask = grown + fixed, torch.ones_like(unread)
        return finished.tokens[:, : int(finished.length.max())]

    def _candidates(
        self, scores: Tensor, running: Tensor, context: Context, sampling: Sampling
    ) -> tuple[Tensor, Tensor]:
        """The falling scores of enough continuations that all beams can go on, and their places."""
        per_beam = max(2, 1 + context.end_tokens.size(0))
        if sampling.temperature > 0:
            scores = self.sampler(scores, sampling, per_beam)
        if self.renormalizes:
            scores = scores.log_softmax(1)
        scores = (scores + running.view(-1, 1)).view(running.size(0), -1)
        count = min(per_beam * running.size(1), scores.size(1))
        if sampling.temperature > 0:
            drawn = torch.multinomial(scores.softmax(1), count)
            scores, order = scores.gather(1, drawn).sort(1, descending=True)
            return scores, drawn.gather(1, order)
        scores, places = scores.topk(count, 1)
        return scores, places

    def _may_improve(self, worst: Tensor, best_running: Tensor, count: int, context: Context) -> Tensor:
        count = context.max_length - context.prompt_length if self.hopes_for_length else count
        is_better: Tensor = best_running / count**self.length_penalty > worst
        return is_better & (worst == self.EMPTY) if self.stops_when_full else is_better


def _spread(x: Tensor, rows: Tensor, batch: int, fill: float) -> Tensor:
    """A batch that has the rows of ``x`` at ``rows``."""
    if rows.size(0) == batch:
        return x
    return x.new_full([batch] + list(x.shape[1:]), fill).index_copy_(0, rows, x)


def _entered(finished: _Finished, scores: Tensor, candidates: Tensor, padding: Tensor) -> _Finished:
    """``finished``, with the first candidates entered at these scores."""
    best, place = scores.max(1, keepdim=True)
    is_best = best > finished.scores[:, :1]
    padded = torch.cat([finished.tokens, padding.expand(scores.size(0), 1)], 1)
    return _Finished(
        torch.cat([finished.scores, scores], 1).topk(scores.size(1), 1)[0],
        torch.where(is_best, _picked(candidates, place)[:, 0], padded),
        finished.length.masked_fill(is_best[:, 0], candidates.size(2)),
    )


def _picked(candidates: Tensor, places: Tensor) -> Tensor:
    return candidates.gather(1, places.unsqueeze(2).expand(-1, -1, candidates.size(2)))
