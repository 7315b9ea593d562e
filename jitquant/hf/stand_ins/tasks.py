"""Finds the tasks that a model serves, in transformers' own tables of classes."""

from typing import Any

from ...passes.errors import ConfigError
from ...runtime.extras import require

SPEECH, GENERATION = "automatic-speech-recognition", "text-generation"
# transformers 5 has no pipeline for these.
WITHOUT_PIPELINE = QUESTIONS, TEXT_TO_TEXT, IMAGE_TO_TEXT = (
    "question-answering",
    "text-to-text",
    "image-to-text",
)
# By the middle of a table's name. The first task of the first table that lists a class is its default.
_TASKS = {
    "SEQUENCE_CLASSIFICATION": ("text-classification", "zero-shot-classification"),
    "TOKEN_CLASSIFICATION": ("token-classification",),
    "QUESTION_ANSWERING": (QUESTIONS,),
    "CTC": (SPEECH,),
    "SPEECH_SEQ_2_SEQ": (SPEECH,),
    "SEQ_TO_SEQ_CAUSAL_LM": (TEXT_TO_TEXT,),
    "CAUSAL_LM": (GENERATION,),
    "MASKED_LM": ("fill-mask",),
    "IMAGE_CLASSIFICATION": ("image-classification",),
    "OBJECT_DETECTION": ("object-detection",),
    "SEMANTIC_SEGMENTATION": ("image-segmentation",),
    "DEPTH_ESTIMATION": ("depth-estimation",),
    "AUDIO_CLASSIFICATION": ("audio-classification",),
}
_FEATURES = {"input_ids": "feature-extraction", "pixel_values": "image-feature-extraction"}


def of(model: Any) -> tuple[str, ...]:
    tables, name = require("transformers.models.auto.modeling_auto", "hf"), type(model).__name__
    for kind, tasks in _TASKS.items():
        listed = getattr(tables, f"MODEL_FOR_{kind}_MAPPING_NAMES").values()
        if any(name in (names if isinstance(names, tuple) else [names]) for names in listed):
            return tasks
    if model.can_generate():
        return (IMAGE_TO_TEXT,) if model.main_input_name == "pixel_values" else ()
    has_head = "For" in name
    return () if has_head or model.main_input_name not in _FEATURES else (_FEATURES[model.main_input_name],)


def for_pipeline(model: Any, task: str | None) -> str:
    served = [each for each in of(model) if each not in WITHOUT_PIPELINE]
    if not served:
        method = "its generate" if model.can_generate() else "it on what its processor gives"
        raise ConfigError(f"No pipeline of transformers runs a {type(model).__name__}. Call {method}.")
    if task is None:
        return served[0]
    if require("transformers.pipelines", "hf").TASK_ALIASES.get(task, task) not in served:
        raise ConfigError(f"A {type(model).__name__} serves {' and '.join(served)}, and not {task}.")
    return task
