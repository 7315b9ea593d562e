"""``quantize_pretrained`` and ``load_pretrained``."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from ..options import Options, takes_options
from ..passes.errors import ConfigError
from ..runtime import archive_formats, archives
from ..runtime.extras import require
from . import inputs, loading, stand_ins
from .stand_ins.stored import Stored
from .subject import traced


@takes_options
def quantize_pretrained(
    model: Any,
    calibration: inputs.Source | None = None,
    *,
    revision: str | None = None,
    processor: Any = None,
    columns: str | Sequence[str] = (),
    max_samples: int | None = None,
    **options: Any,
) -> Any:
    """Quantize a Hugging Face model, and give what ``load_pretrained`` would. Its ``save`` writes one file.

    Args:
        model: A name on the hub, a folder, or a loaded model of transformers or sentence-transformers,
            which is not changed.
        calibration: A file or a folder, or an iterable of texts, pairs, chats, images or recordings.
        revision: A branch, tag or commit of a model on the hub.
        processor: A tokenizer or processor to use in place of the model's own.
        columns: The column that holds the samples, if they are rows of a table. Give two for pairs.
        max_samples: How many samples to take: by default 100, or 32 for a generator.
        options: Any of the fields of ``jitquant.Options``. ``evaluate`` is given a model like the result.
    """
    # A bad option should show before a download starts.
    Options(**options).chosen_target()
    with _logging_restored():
        loaded = loading.load(Path(model) if isinstance(model, os.PathLike) else model, revision, processor)
        subject = traced(loaded, calibration, [columns] if isinstance(columns, str) else columns, max_samples)
        if evaluate := options.get("evaluate"):
            options["evaluate"] = lambda module: evaluate(
                stand_ins.build(Stored(loaded.name, subject.served(module), subject.files), None)
            )
        saving = subject.saved(subject.served(subject.quantized(**options).module))
    with saving as archive:
        return load_pretrained(archive)


def load_pretrained(path: str | os.PathLike[str] | BinaryIO, *, library: str | None = None) -> Any:
    """A model that stands in for the one that was quantized, from that one file and with no network.

    It is an instance of the original's class, and has its config, ``processor`` and ``tokenizer``.

    Args:
        path: A file from ``quantize_pretrained`` or ``jitquant quantize --hf``.
        library: "sentence-transformers" makes a ``CrossEncoder`` of any text classifier, and "transformers"
            keeps a reranker as a classifier. By default the model's own files decide.
    """
    if library not in (None, *stand_ins.LIBRARIES):
        raise ConfigError(f"library is {' or '.join(stand_ins.LIBRARIES)}, not {library!r}.")
    require("transformers", "hf")
    file = archives.as_file(path)
    name = str(file) if isinstance(file, Path) else "The file"
    module, files = archives.load(file), archives.extra_files(file)
    # Another torch may write the same model a little larger.
    return stand_ins.build(Stored(name, module, files, 2 * archive_formats.unpacked_size(file)), library)


@contextlib.contextmanager
def _logging_restored() -> Iterator[None]:
    """Loading a model silences transformers for the whole process, which is the caller's."""
    logging = require("transformers", "hf").logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
