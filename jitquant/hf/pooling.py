"""What a sentence-transformers model does after its encoder: pooling, dense layers and normalizing."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..passes.errors import ModelError
from ..runtime.extras import require

Fetch = Callable[[str], Path | None]


def _sum(states: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    return (states * mask).sum(1), mask.sum(1).clamp(min=1e-9)


def _mean(states: Tensor, mask: Tensor) -> Tensor:
    total, count = _sum(states, mask)
    return total / count


def _over_root(states: Tensor, mask: Tensor) -> Tensor:
    total, count = _sum(states, mask)
    return total / count.sqrt()


def _pick(states: Tensor, position: Tensor) -> Tensor:
    return states.gather(1, position.expand(-1, -1, states.size(2)))[:, 0]


# In the order in which several are joined. The second name is the flag that older files have.
_MODES: dict[tuple[str, str], Callable[[Tensor, Tensor], Tensor]] = {
    ("cls", "cls_token"): lambda states, mask: _pick(states, mask.argmax(1, keepdim=True)),
    ("max", "max_tokens"): lambda states, mask: states.masked_fill(mask == 0, -1e9).amax(1),
    ("mean", "mean_tokens"): _mean,
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): _over_root,
    ("weightedmean", "weightedmean_tokens"): lambda states, mask: _mean(states, mask * _positions(mask)),
    ("lasttoken", "lasttoken"): lambda states, mask: _pick(states, _last(mask)),
}


def _positions(mask: Tensor) -> Tensor:
    return torch.ones_like(mask).cumsum(1)


def _last(mask: Tensor) -> Tensor:
    return (mask * _positions(mask)).argmax(1, keepdim=True)


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=1)


@dataclass(frozen=True)
class Pooling:
    """``most_tokens`` is where the model cuts a text off."""

    modes: list[Callable[[Tensor, Tensor], Tensor]]
    layers: nn.Sequential
    most_tokens: int | None

    def __call__(self, states: Tensor, attention_mask: Tensor) -> Tensor:
        mask = attention_mask.unsqueeze(-1).to(states.dtype)
        pooled = [mode(states, mask) for mode in self.modes]
        embedding: Tensor = self.layers(pooled[0] if len(pooled) == 1 else torch.cat(pooled, 1))
        return embedding


def read_pooling(fetch: Fetch) -> Pooling | None:
    """The steps that ``modules.json`` lists after the encoder, if the model has any."""
    steps = [(step["type"].rpartition(".")[2], step["path"]) for step in _read(fetch, "modules.json") or []]
    kinds = [kind for kind, _ in steps]
    if kinds in ([], ["Transformer"]):
        return None
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise ModelError(
            f"This model's steps are {', '.join(kinds)}. jitquant knows a Transformer and its Pooling, "
            "followed by Dense and Normalize."
        )
    layers = [_dense(fetch, folder) if kind == "Dense" else _Normalize() for kind, folder in steps[2:]]
    most_tokens = (_read(fetch, "sentence_bert_config.json") or {}).get("max_seq_length")
    return Pooling(_modes(fetch, steps[1][1]), nn.Sequential(*layers).requires_grad_(False), most_tokens)


def _read(fetch: Fetch, file: str) -> Any:
    found = fetch(file)
    return None if found is None else json.loads(found.read_bytes())


def _modes(fetch: Fetch, folder: str) -> list[Callable[[Tensor, Tensor], Tensor]]:
    config = _read(fetch, f"{folder}/config.json") or {}
    by_name = {name: mode for (name, _), mode in _MODES.items()}
    names = config.get("pooling_mode") or [
        name for name, flag in _MODES if config.get(f"pooling_mode_{flag}")
    ]
    names = [names] if isinstance(names, str) else names
    if not names or set(names) - by_name.keys():
        raise ModelError(f"{folder}/config.json names no pooling that jitquant knows: {', '.join(by_name)}.")
    return [by_name[name] for name in names]


def _dense(fetch: Fetch, folder: str) -> nn.Module:
    config, weights = _read(fetch, f"{folder}/config.json"), fetch(f"{folder}/model.safetensors")
    if config is None or weights is None:
        raise ModelError(f"The model's dense layer needs config.json and model.safetensors in {folder}.")
    # The file names a class to import. Only torch's own activations are taken.
    name = config["activation_function"]
    activation = name.rpartition(".")[2]
    if not name.startswith("torch.nn.") or activation not in (*nn.modules.activation.__all__, "Identity"):
        raise ModelError(f"The model's dense layer ends in {name!r}, which is none of torch's activations.")
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    nn.ModuleDict({"linear": linear}).load_state_dict(require("safetensors.torch", "hf").load_file(weights))
    return nn.Sequential(linear, getattr(nn, activation)())
