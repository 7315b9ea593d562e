"""Sets up the tokenizer that is stored with a result, so that it gives the tokens that the model expects.

``tokenizers`` obeys the padding and truncation in ``tokenizer.json``, while transformers overrides them in
each call. So a published file often holds settings that its model has never been run with.
"""

import copy
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..passes.errors import ModelError
from ..runtime.extras import require

# transformers gives a tokenizer with no limit one of 1e30.
_NO_LIMIT = 10**9
_PROBE_WORDS = 12
_MAX_PROBE_WORDS = 40_000


def check_has_words(name: str, tokenizer: Any) -> None:
    # Where it finds no files, transformers makes up a tokenizer that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise ModelError(f"{name} has no tokenizer. Save one beside the model with its save_pretrained.")


def ensure_padding(tokenizer: Any, config: Any) -> None:
    """Give a pad token to a tokenizer with none. It is then hidden by the mask, and may be real text too."""
    if tokenizer.pad_token is not None:
        return
    own = getattr(config, "pad_token_id", None)
    # Naming an ordinary token would make it special, and change how text is split.
    special = [own] if own in tokenizer.all_special_ids else [tokenizer.eos_token_id, tokenizer.unk_token_id]
    chosen = next((each for each in special if each is not None), 0)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(chosen)
    tokenizer.borrows_pad_token = True


def pad_id(tokenizer: Any) -> int | None:
    """The id that marks padding, if the tokenizer came with one."""
    return None if getattr(tokenizer, "borrows_pad_token", False) else tokenizer.pad_token_id


def limit_of(tokenizer: Any, most_positions: int | None) -> int | None:
    limit: int = min(tokenizer.model_max_length, most_positions or _NO_LIMIT)
    return limit if limit < _NO_LIMIT else None


def configured(tokenizer: Any, limit: int | None) -> Any:
    """A copy that cuts texts at ``limit`` tokens, and pads a batch only to its longest text."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.model_max_length = limit or tokenizer.model_max_length
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_padding()
        backend.no_truncation()
        if pad_id(tokenizer) is not None:
            backend.enable_padding(
                direction=tokenizer.padding_side,
                pad_id=tokenizer.pad_token_id,
                pad_type_id=tokenizer.pad_token_type_id,
                pad_token=tokenizer.pad_token,
            )
        if limit:
            backend.enable_truncation(limit, direction=tokenizer.truncation_side)
    return tokenizer


def files_of(processors: list[Any], configs: dict[str, Any]) -> dict[str, bytes]:
    """What ``save_pretrained`` writes for the processors, and each config under its name."""
    with tempfile.TemporaryDirectory(prefix="jitquant-") as name:
        folder = Path(name)
        _save(processors, configs, folder)
        if (file := folder / "tokenizer.json").exists():
            # Indentation is nearly half of the file.
            require("tokenizers", "hf").Tokenizer.from_file(str(file)).save(str(file), pretty=False)
        files = sorted(file for file in folder.rglob("*") if file.is_file())
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def _save(processors: list[Any], configs: dict[str, Any], folder: Path) -> None:
    for processor in processors:
        processor.save_pretrained(folder)
    for file, config in configs.items():
        config.to_json_file(folder / file)


def probe_texts(tokenizer: Any) -> list[str]:
    """Texts of several lengths and cases, of words that the tokenizer knows."""
    decoded = (tokenizer.decode([index]).strip() for index in range(len(tokenizer)))
    known = (word for word in decoded if len(word) > 1 and word.isalnum() and word.islower())
    # A whole word, unlike a piece of one, shows whether the space before it joins it.
    whole = (word for word in known if len(tokenizer.tokenize(f" {word}")) == 1)
    words = list(itertools.islice(whole, _PROBE_WORDS)) or ["some", "plain", "words"]
    return [" ".join(words), " ".join(words[:2]).title(), " ".join(words[:2:-1]).upper() + ", or 42."]


def equivalent_tokenizer(
    name: str,
    tokenizer: Any,
    limit: int | None,
    configs: dict[str, Any],
    original: Callable[[Any], list[int]],
    prompt: str,
    takes_pairs: bool,
) -> Any:
    """A tokenizer that, once stored and loaded by either library, gives the ids that ``original`` gives.

    ``original`` may lower the case, add a ``prompt`` or apply a chat template. Each of these can be written
    into ``tokenizer.json`` in a way that suits some tokenizers, so the ways are tried in turn.
    """
    usual = probe_texts(tokenizer)
    if limit and limit == tokenizer.model_max_length and limit < _MAX_PROBE_WORDS:
        usual.append(" ".join(itertools.islice(itertools.cycle(usual[0].split()), limit + 5)))
    rare = ["", f"({usual[1]})", f" {usual[1]}\n", f"{usual[1]} {tokenizer.pad_token} {usual[1]}"]
    samples = [(text, usual[0]) if takes_pairs else text for text in usual + rare]
    expected = list(map(original, samples))
    best, most = None, 0
    for candidate in _candidates(tokenizer, prompt, usual[0], expected[0], takes_pairs):
        candidate = configured(candidate, limit)
        agrees = _agreement(candidate, configs, samples, expected)
        if all(agrees):
            return candidate
        if all(agrees[: len(usual)]) and sum(agrees) > most:
            best, most = candidate, sum(agrees)
    if best is None:
        raise ModelError(
            f"{name} prepares its text in a way that a stored tokenizer cannot. Load it in Python, and give "
            "a module to jitquant.quantize with samples."
        )
    return best


def _candidates(tokenizer: Any, prompt: str, text: str, ids: list[int], is_pair: bool) -> Iterator[Any]:
    """``ids`` are those that are wanted for ``text``, or for a pair of it."""
    yield tokenizer
    if not hasattr(tokenizer, "backend_tokenizer"):
        return
    yield _generic(tokenizer, prompt)
    # Many tokenizers join a space to the word after it, so a prompt's last space belongs to the text.
    for lead in ("", " "):
        candidate = _generic(tokenizer, lead)
        bare = candidate(text, add_special_tokens=False)["input_ids"]
        starts = [at for at in range(len(ids)) if ids[at : at + len(bare)] == bare]
        if len(starts) > is_pair:
            first, last = starts[-1 - is_pair], starts[-1]
            between, after = ids[first + len(bare) : last], ids[last + len(bare) :]
            template = _template(
                tokenizer, before=ids[:first], between=between if is_pair else after, after=after
            )
            candidate.backend_tokenizer.post_processor = template
            yield candidate


def _generic(tokenizer: Any, lead: str) -> Any:
    """A copy that puts ``lead`` before each text. Unlike a model's own class, its class obeys its file."""
    backend, normalizers = copy.deepcopy(tokenizer.backend_tokenizer), require("tokenizers.normalizers", "hf")
    if lead:
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Prepend(lead), *own])
    kept = ("model_input_names", "model_max_length", "padding_side", "truncation_side")
    generic = require("transformers", "hf").PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **tokenizer.special_tokens_map,
        **{setting: getattr(tokenizer, setting) for setting in kept},
    )
    generic.borrows_pad_token = pad_id(tokenizer) is None
    return generic


def _template(tokenizer: Any, **parts: list[int]) -> Any:
    tokens = [
        {"id": part, "ids": ids, "tokens": tokenizer.convert_ids_to_tokens(ids)}
        for part, ids in parts.items()
    ]
    return require("tokenizers.processors", "hf").TemplateProcessing(
        single="before $A after", pair="before $A between $B:1 after:1", special_tokens=tokens
    )


def _agreement(
    tokenizer: Any, configs: dict[str, Any], samples: list[Any], expected: list[list[int]]
) -> list[bool]:
    """For each sample, whether the stored tokenizer gives the expected ids by both libraries."""
    with tempfile.TemporaryDirectory(prefix="jitquant-") as folder:
        _save([tokenizer], configs, Path(folder))
        loaded = require("transformers", "hf").AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        routes = [loaded(samples, truncation=True)["input_ids"]]
        if (file := Path(folder, "tokenizer.json")).exists():
            backend = require("tokenizers", "hf").Tokenizer.from_file(str(file))
            routes.append([backend.encode_batch([sample])[0].ids for sample in samples])
    return [all(route[index] == ids for route in routes) for index, ids in enumerate(expected)]
