"""Helpers that many tests share."""

import functools
import io
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

import jitquant
from jitquant import compiler, passes
from jitquant.metrics import judge, thresholds
from jitquant.metrics.output_error import errors_between, total_noise
from jitquant.passes import torchscript

ROOT = Path(__file__).resolve().parent.parent
# Options of ``quantize`` for a test of static layers, in a model so small that they read its input.
STATIC_INPUTS = {"skip_passes": ("protect_inputs",)}
# Options of ``quantize`` for a test of kernels: even a small, a first or a last layer is static.
EVERY_LAYER = {"cost_model": False, "repair": False, "skip_passes": ("protect_inputs", "keep_scores_apart")}


def needs_engine(name):
    return pytest.mark.skipif(
        name not in torch.backends.quantized.supported_engines, reason=f"no {name} engine"
    )


@functools.cache
def op_library(namespace):
    """Kept alive: TorchScript knows an op by its id, and takes whatever later gets that id for the op."""
    return torch.library.Library(namespace, "FRAGMENT")


def noise(*shape):
    """Clipped, so that one outlier cannot decide a test."""
    return torch.randn(shape).clamp(-2.0, 2.0)


def samples(*shape, count=8):
    return [noise(*shape) for _ in range(count)]


def script(model):
    return torchscript.script(model.eval())


def saved(model):
    return model.save_to_buffer()


def reload(model):
    return torchscript.load(io.BytesIO(saved(model)))


def sqnr(expected, actual):
    return total_noise(expected, actual).sqnr


def ops(model):
    """How often each kind of op occurs in a module or a Program."""
    program = model if isinstance(model, passes.Program) else passes.flatten(model)
    return Counter(node.kind for node in program.walk())


def after(model, *names):
    """The Program that these passes leave."""
    program = passes.flatten(model)
    passes.run(program, names)
    return program


def feed(model, inputs):
    for sample in inputs:
        model(*sample) if isinstance(sample, tuple) else model(sample)


def drop_in(model, inputs, qconfig=None, **options):
    """Static quantization with the active engine's default qconfig."""
    qconfig = qconfig or jitquant.get_default_qconfig(torch.backends.quantized.engine)
    return jitquant.quantize_jit(model, {"": qconfig}, feed, [inputs], **options)


def batch_norm(kind, channels, **options):
    """A batch norm that is far from the identity, so that a bad fold shows."""
    norm = kind(channels, **options)
    for tensor, low, high in (
        (norm.weight, 1.0, 2.0),
        (norm.bias, -1.0, 1.0),
        (norm.running_mean, -0.5, 0.5),
        (norm.running_var, 0.2, 0.6),
    ):
        if tensor is not None:
            nn.init.uniform_(tensor, low, high)
    return norm


def python(*arguments, **environment):
    """Run Python in another process, with this checkout importable."""
    env = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    return subprocess.run([sys.executable, *map(str, arguments)], env=env, capture_output=True, text=True)


def decided(model, calibration=None, **options):
    """The float program with its final plan, and the calls that its result would be validated on."""
    trial = compiler.decide(model, calibration, jitquant.Options(**options))
    return trial.program, trial.validator.samples


def verdicts(expected, actual, logit_widths=None):
    """How the outputs of these results stand to the tolerance of repair."""
    errors = errors_between(["forward"] * len(expected), expected, actual, logit_widths)
    return judge.verdicts(errors, thresholds.REQUIRED)
