"""Runs a stand-in's own task on texts or files, for the command line."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..data import objects
from ..passes.errors import CalibrationError, ConfigError, JitquantError, last_line
from ..passes.notices import notify
from ..runtime.extras import require
from .inputs import image_mode
from .stand_ins import tasks

NEW_TOKENS = 256
_MAX_ANSWER_TOKENS = 30


@dataclass(frozen=True)
class Request:
    """``stream`` is called with each piece of a generator's text as it comes."""

    max_new_tokens: int | None
    no_chat_template: bool
    timestamps: bool
    language: str | None
    stream: Callable[[str], None] | None


class Answer(NamedTuple):
    """``text`` is for people, and ``content`` is plain data."""

    text: str
    content: Any
    was_streamed: bool = False


def takes_text(model: Any) -> bool:
    return bool(getattr(model, "main_input_name", "input_ids") == "input_ids")


def answer(model: Any, given: list[Any], request: Request) -> tuple[str, list[Answer]]:
    """The model's task, and its answers. ``given`` are texts, or the paths of images or recordings."""
    task = _task_of(model)
    _check_applies(model, task, request)
    refusal = require("transformers.pipelines.base", "hf").PipelineException
    try:
        with torch.no_grad():
            if task in _OF_ALL:
                return task, [_OF_ALL[task](model, given)]
            return task, [_OF_EACH[task](model, _decoded(model, each), request) for each in given]
    except JitquantError:
        raise
    except (ValueError, IndexError, RuntimeError, torch.jit.Error, refusal) as error:
        raise CalibrationError(f"The model refuses this input: {last_line(error)}") from error


def _task_of(model: Any) -> str:
    if not hasattr(model, "pipeline"):
        return "ranking" if hasattr(model, "rank") else "embedding"
    task = next(iter(tasks.of(model)), "")
    if task not in _OF_ALL | _OF_EACH:
        raise ConfigError(
            f"The command cannot print what a {type(model).__name__} gives. Use jitquant.load_pretrained."
        )
    return task


def _check_applies(model: Any, task: str, request: Request) -> None:
    is_whisper = task == tasks.SPEECH and model.config.model_type == "whisper"
    applies = {
        "max_new_tokens": hasattr(model, "pipeline") and model.can_generate(),
        "no_chat_template": task == tasks.GENERATION,
        "timestamps": is_whisper,
        "language": is_whisper,
    }
    for name, is_valid in applies.items():
        if getattr(request, name) and not is_valid:
            raise ConfigError(f"--{name.replace('_', '-')} does not apply to a {type(model).__name__}.")


def _decoded(model: Any, item: Any) -> Any:
    if takes_text(model):
        _warn_if_cut(model, item)
        return item
    if model.image_processor:
        return objects.image_of(item, image_mode(model.config))
    return objects.waveform_of(item, model.feature_extractor.sampling_rate)


def _warn_if_cut(model: Any, *texts: str) -> None:
    limit, is_prompt = model.tokenizer.model_max_length, hasattr(model, "generate")
    if not is_prompt and len(model.tokenizer(*texts, verbose=False).input_ids) > limit:
        notify(f"The model reads only {limit} tokens, so the text that starts {texts[-1][:40]!r} is cut.")


def _labels(model: Any, item: Any, _: Request) -> Answer:
    found = model.pipeline()(item, **({"truncation": True} if takes_text(model) else {}))
    return Answer("\n".join(f"{each['score']:.4f}  {each['label']}" for each in found), found)


def _objects(model: Any, image: Any, _: Request) -> Answer:
    found = model.pipeline()(image)
    lines = (f"{each['score']:.4f}  {each['label']}  {list(each['box'].values())}" for each in found)
    return Answer("\n".join(lines), found)


def _entities(model: Any, text: str, _: Request) -> Answer:
    found = model.pipeline(aggregation_strategy="simple")(text)
    found = [each | {"score": float(each["score"])} for each in found]
    lines = (f"{each['score']:.4f}  {each['entity_group']}  {each['word']}" for each in found)
    return Answer("\n".join(lines), found)


def _filled(model: Any, text: str, _: Request) -> Answer:
    found = model.pipeline()(text, tokenizer_kwargs={"truncation": True})
    # A text with several masks gets a list for each.
    flat = found if isinstance(found[0], dict) else [each for some in found for each in some]
    return Answer("\n".join(f"{each['score']:.4f}  {each['sequence']}" for each in flat), found)


def _vectors(rows: list[Any], content: Any) -> Answer:
    return Answer("\n".join(" ".join(f"{x:.6g}" for x in row) for row in rows), content)


def _embedding(model: Any, text: str, _: Request) -> Answer:
    vector = model.encode(text, convert_to_tensor=True).to_dense().tolist()
    return _vectors([vector], vector)


def _features(model: Any, item: Any, _: Request) -> Answer:
    (states,) = model.pipeline()(
        item, return_tensors=True, **({"truncation": True} if takes_text(model) else {})
    )
    return _vectors(states.reshape(len(states), -1).tolist(), states.tolist())


def _ranking(model: Any, given: list[str]) -> Answer:
    query, *documents = given
    if not documents:
        raise ConfigError("A reranker takes a query, and then at least one document.")
    for document in documents:
        _warn_if_cut(model, query, document)
    found = [
        each | {"score": float(each["score"])} for each in model.rank(query, documents, return_documents=True)
    ]
    found = [each | {"corpus_id": int(each["corpus_id"])} for each in found]
    return Answer("\n".join(f"{each['score']:.4f}  {each['text']}" for each in found), found)


def _span(model: Any, given: list[str]) -> Answer:
    """The likeliest short span of the context. transformers 5 has dropped its pipeline for this."""
    if len(given) != 2:
        raise ConfigError("This model takes two inputs: a question, and then the context that answers it.")
    _warn_if_cut(model, *given)
    batch = model.tokenizer(
        *given, truncation="only_second", return_offsets_mapping=True, return_tensors="pt"
    )
    offsets, outputs = batch.pop("offset_mapping")[0], model(**batch)
    outside = torch.tensor([sequence != 1 for sequence in batch.sequence_ids()])
    starts, ends = (x[0].masked_fill(outside, -torch.inf).softmax(0) for x in outputs[:2])
    scores = torch.outer(starts, ends).triu().tril(_MAX_ANSWER_TOKENS - 1)
    first, last = divmod(int(scores.argmax()), len(ends))
    start, end = int(offsets[first, 0]), int(offsets[last, 1])
    text = given[1][start:end]
    return Answer(text, {"answer": text, "score": float(scores.max()), "start": start, "end": end})


def _transcript(model: Any, waveform: Any, request: Request) -> Answer:
    wanted = {"max_new_tokens": request.max_new_tokens, "language": request.language}
    options: dict[str, Any] = {}
    if model.can_generate():
        # The pipeline's own default is five beams.
        options["generate_kwargs"] = {"num_beams": model.generation_config.num_beams or 1}
        options["generate_kwargs"] |= {name: value for name, value in wanted.items() if value}
    if model.config.model_type == "whisper":
        # Whisper finds its way through a long recording by the timestamps.
        options["return_timestamps"] = request.timestamps or len(waveform) > model.feature_extractor.n_samples
    found = model.pipeline()(waveform, **options)
    if not request.timestamps:
        return Answer(found["text"].strip(), {"text": found["text"]})
    seconds = len(waveform) / model.feature_extractor.sampling_rate
    segments = ((*each["timestamp"], each["text"].strip()) for each in found["chunks"])
    lines = (
        f"[{start:7.2f} {seconds if end is None else end:7.2f}]  {text}" for start, end, text in segments
    )
    return Answer("\n".join(lines), found)


def _generated(model: Any, item: Any, request: Request) -> Answer:
    tokenizer, config = model.tokenizer, model.generation_config
    is_decoder = not model.config.is_encoder_decoder
    if is_decoder and tokenizer.chat_template and not request.no_chat_template:
        batch = tokenizer.apply_chat_template(
            [{"role": "user", "content": item}], add_generation_prompt=True, return_tensors="pt"
        )
    else:
        batch = (model.image_processor or tokenizer)(item, return_tensors="pt")
    batch.pop("token_type_ids", None)
    own = config.max_new_tokens or config.max_length
    options = (
        {} if own and not request.max_new_tokens else {"max_new_tokens": request.max_new_tokens or NEW_TOKENS}
    )
    # Beam search knows its first token only at the end.
    if stream := request.stream if (config.num_beams or 1) == 1 else None:
        streamer = require("transformers", "hf").TextStreamer(tokenizer, True, skip_special_tokens=True)
        streamer.on_finalized_text = lambda text, stream_end=False: stream(text + "\n" * stream_end)
        options["streamer"] = streamer
    (tokens,) = model.generate(**batch, **options, num_return_sequences=1, return_dict_in_generate=False)
    text = tokenizer.decode(
        tokens[batch["input_ids"].size(1) if is_decoder else 0 :], skip_special_tokens=True
    )
    return Answer(text, {"text": text}, was_streamed=stream is not None)


_OF_ALL: dict[str, Any] = {"ranking": _ranking, tasks.QUESTIONS: _span}
_OF_EACH: dict[str, Any] = {
    **dict.fromkeys(("text-classification", "image-classification", "audio-classification"), _labels),
    **dict.fromkeys(("feature-extraction", "image-feature-extraction"), _features),
    **dict.fromkeys((tasks.GENERATION, tasks.TEXT_TO_TEXT, tasks.IMAGE_TO_TEXT), _generated),
    "embedding": _embedding,
    "token-classification": _entities,
    "fill-mask": _filled,
    "object-detection": _objects,
    tasks.SPEECH: _transcript,
}
