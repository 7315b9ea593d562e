"""Run a Hugging Face model that jitquant has quantized, and print its answer.

An input is a text, or the name of a file with a text, an image or a recording; - reads a text from
stdin. A reranker takes a query and then documents, and a model that answers questions takes a
question and a context. Any other model answers each input in turn.

examples:
  jitquant run sentiment.pt "the best film of the year"
  jitquant run chat.pt "Why is the sky blue?" --max-new-tokens 100
  jitquant run whisper.pt talk.mp3 --timestamps
"""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

from ..data.texts import read_text
from ..hf import answers
from ..hf.api import load_pretrained
from ..passes.errors import CalibrationError
from ..runtime.extras import require
from .option_types import positive
from .outcome import Outcome, print_out


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a file from jitquant quantize --hf")
    parser.add_argument("inputs", nargs="+", metavar="TEXT|FILE", help="what the model is to work on")
    group = parser.add_argument_group("generators")
    group.add_argument(
        "--max-new-tokens", type=positive(int), metavar="N",
        help=f"the most tokens to add (default: the model's, or {answers.NEW_TOKENS})",
    )  # fmt: skip
    group.add_argument("--no-chat-template", action="store_true", help="continue the text as it is")
    group = parser.add_argument_group("Whisper")
    group.add_argument("--timestamps", action="store_true", help="print each segment with its times")
    group.add_argument("--language", metavar="CODE", help="such as en (default: detected)")


def run(options: argparse.Namespace) -> Outcome:
    require("transformers", "hf").logging.set_verbosity_error()
    model = load_pretrained(options.model)
    given = [_text(each) if answers.takes_text(model) else _file(each) for each in options.inputs]
    request = answers.Request(
        options.max_new_tokens,
        options.no_chat_template,
        options.timestamps,
        options.language,
        None if options.json else _stream,
    )
    task, found = answers.answer(model, given, request)
    text = "\n".join(each.text for each in found if not each.was_streamed)
    return Outcome(text, {"task": task, "answers": [each.content for each in found]})


def _stream(text: str) -> None:
    print_out(text, end="")


def _text(argument: str) -> str:
    text = sys.stdin.read().strip() if argument == "-" else argument
    # A long text is no valid name of a file.
    with contextlib.suppress(OSError):
        if argument != "-" and Path(argument).is_file():
            text = read_text(Path(argument))
    if not text.strip():
        raise CalibrationError("An input is empty. Give a text, or a file that holds one.")
    return text


def _file(argument: str) -> Any:
    if not Path(argument).is_file():
        raise CalibrationError(f"This model takes an image or a recording, and there is no file {argument}.")
    return Path(argument)
