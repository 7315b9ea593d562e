"""A float model that is ready for ``quantize``, with what it takes to write its result."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.jit import ScriptModule

from .. import compiler
from ..driver.trials import Trial
from ..options import Options
from ..passes.bridge import assembler, scratch_weights
from ..passes.errors import ConfigError
from ..passes.program.settings import PassSettings
from ..runtime import archives, shape_note
from ..runtime.archive_formats import File
from . import decoders, encoders, generation, inputs, own_text, single_pass, validation
from .pretrained import Pretrained

Samples = Mapping[str, Any]

_MAX_CODE_BYTES = 2**28


def _unchanged(model: ScriptModule) -> ScriptModule:
    return model


class _DecoderOptions(Options):
    def for_passes(self) -> PassSettings:
        return replace(super().for_passes(), is_decoder=True)


@dataclass(frozen=True)
class Subject:
    """A float ``model`` and its ``samples``, with the ``files`` that go with its result.

    A generator's model is only its core. ``served`` makes the module that users call from a quantized
    one, ``core_of`` is its inverse, and ``served_samples`` are inputs for that module. ``check`` raises if
    that module, once it is saved and loaded, does not do what its core does. ``options`` is the class to
    give the user's options to. ``low_bit_samples`` makes those that serve weights of under 8 bits better.
    """

    model: ScriptModule
    samples: Samples | None
    served_samples: Samples | None
    files: dict[str, bytes]
    size_bytes: int
    served: Callable[[ScriptModule], ScriptModule] = _unchanged
    core_of: Callable[[ScriptModule], ScriptModule] = _unchanged
    check: Callable[[ScriptModule], None] | None = None
    options: type[Options] = Options
    low_bit_samples: Callable[[], Samples] | None = None

    def quantized(self, **given: Any) -> Trial:
        options = self.options(**given)
        samples = self.low_bit_samples() if self.low_bit_samples and options.has_low_bits else self.samples
        return compiler.quantize(self.model, samples, options)

    @contextlib.contextmanager
    def saved(self, served: ScriptModule) -> Iterator[File]:
        """The checked archive of the module that users call, for a while."""
        files = self.files | shape_note.for_samples(served, self.served_samples)
        # A layer may have a float form beside a quantized one.
        max_bytes = 2 * self.size_bytes + sum(map(len, files.values())) + _MAX_CODE_BYTES
        saving = assembler.saved(served, max_bytes, files)
        # If the caller has let go of the module too, its copy takes its place in memory.
        del served
        with saving as archive:
            if self.check:
                self.check(archives.load(archive))
            yield archive


def traced(
    pretrained: Pretrained,
    calibration: inputs.Source | None,
    columns: Sequence[str] = (),
    limit: int | None = None,
    may_generate: bool = True,
) -> Subject:
    """Unless ``may_generate``, the model has one method, as an ONNX file needs."""
    batches = None if calibration is None else inputs.read(pretrained, calibration, columns, limit)
    scratch_weights.move_to_file(pretrained.model)
    samples = None if batches is None else {"forward": batches}
    files, size = pretrained.files, pretrained.weight_bytes
    if not pretrained.generates:
        return Subject(encoders.trace_encoder(pretrained, batches), samples, samples, files, size)
    if not may_generate:
        if pretrained.model.config.is_encoder_decoder:
            raise ConfigError(
                f"An ONNX file holds one method, and {pretrained.name} needs an encoder and a decoder."
            )
        return Subject(single_pass.trace_single_pass(pretrained), samples, samples, files, size)
    core = decoders.trace_decoder(pretrained)
    calls = None if batches is None else validation.calibration_for(pretrained, core, batches)
    served = functools.partial(generation.generator_for, pretrained)
    core_of = functools.partial(generation.core_of, pretrained)
    checked = batches or [inputs.example_batch(pretrained)]
    check = functools.partial(validation.check_written, pretrained, checked)

    def with_own_text() -> Samples:
        texts = [*(batches or ()), *own_text.written_by(pretrained, core)]
        return validation.calibration_for(pretrained, core, inputs.Batches(texts, lambda batch: batch))

    low_bits = with_own_text if own_text.is_useful(pretrained, has_samples=batches is not None) else None
    return Subject(core, calls, samples, files, size, served, core_of, check, _DecoderOptions, low_bits)
