"""Lowers an exported program with ExecuTorch, and runs the file in its runtime.

ExecuTorch is imported only in a child process. It prints a lot, sets up the root logger, and may crash.
"""

import contextlib
import functools
import importlib.metadata
import io
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map_only

from ..passes.backend.deployment import parse_version, show_version
from ..passes.errors import ConfigError, ModelError
from ..runtime.calls import Call
from ..runtime.extras import require
from .executorch_edge import respell_edge_ops, use_float_operands
from .executorch_partitions import Op, check_kernels, ops_of, partitions_of
from .isolation import Worker, WorkerError
from .pt2_session import plain

RUNTIME = "ExecuTorch"
# The method that gives the extra files, as JSON.
EXTRA_FILES = "extra_files"
# Each release is built against one version of torch.
RELEASE_FOR_TORCH = {(2, 13): (1, 4), (2, 14): (1, 5), (2, 15): (1, 6)}

_EXTRA = "executorch"


def check_release() -> None:
    """Raise unless the ExecuTorch for this torch is installed. This imports nothing, and so is quick."""
    ours, installed = parse_version(str(torch.__version__)), None
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        installed = parse_version(importlib.metadata.version("executorch"))
    wanted, needs = RELEASE_FOR_TORCH.get(ours), f"With torch {show_version(ours)}, a .pte file needs"
    if wanted is None:
        # A later release may be the one for this torch. The file's check will show.
        if installed is None or installed <= max(RELEASE_FOR_TORCH.values()):
            oldest, *_, newest = map(show_version, RELEASE_FOR_TORCH)
            raise ConfigError(
                f"{needs} a newer ExecuTorch than any that jitquant knows. Use torch {oldest} to {newest}, "
                f"and install jitquant with its [{_EXTRA}] extra."
            )
    elif installed != wanted:
        found = f"{show_version(installed)} is installed" if installed else f"the [{_EXTRA}] extra is missing"
        release = show_version(wanted)
        raise ConfigError(
            f"{needs} ExecuTorch {release}, and {found}. Run `pip install 'executorch=={release}.*'`."
        )


class Lowered(NamedTuple):
    """A file's ``content``, XNNPACK's ops in each of the ``partitions``, and those ``left`` to ExecuTorch."""

    content: bytes
    partitions: list[list[Op]]
    left: list[Op]

    @property
    def share_left(self) -> float:
        """The part of all that the ops write which ExecuTorch's own kernels write."""
        left, *delegated = (sum(op.elements for op in ops) for ops in (self.left, *self.partitions))
        return left / max(left + sum(delegated), 1)


class Session:
    """An exported program's ``lowered`` form, in a process of its own."""

    def __init__(self, exported: ExportedProgram, files: Mapping[str, str]) -> None:
        runner = _Runner(exported, files)
        self._worker = Worker(lambda method, *args: method(runner, *args))
        try:
            outcome = self._worker(_Runner.lower)
        except WorkerError as error:
            raise ModelError(f"ExecuTorch cannot take this model: {error}") from None
        if isinstance(outcome, Exception):
            raise outcome
        self.lowered: Lowered = outcome

    def run(self, call: Call) -> list[Any]:
        arguments = tree_leaves(plain([call.args, call.kwargs]))
        results: list[Any] = self._worker(_Runner.run, arguments)
        return results


class _Runner:
    """The side of a ``Session`` that calls ExecuTorch."""

    def __init__(self, exported: ExportedProgram, files: Mapping[str, str]) -> None:
        self._exported, self._files = exported, files

    def lower(self) -> Lowered | Exception:
        """An error of ours is returned, so that it keeps its class and its words."""
        try:
            return self._lower(lambda name: require(f"executorch.{name}", _EXTRA))
        except (ConfigError, ModelError) as error:
            return error

    def _lower(self, load: Callable[[str], Any]) -> Lowered:
        exir, self._runtime = load("exir"), load("runtime").Runtime.get()
        load("kernels.quantized")
        aten = load("exir.dialects._ops").ops.edge.aten
        use_float_operands(self._exported)
        # The partitioner claims every maximum along an axis, and then fails on most.
        configs = load("backends.xnnpack.partition.config").ALL_PARTITIONER_CONFIGS
        configs = [config for config in configs if config.target_name != "max.dim"]
        edge = exir.to_edge_transform_and_lower(
            self._exported,
            transform_passes=[functools.partial(respell_edge_ops, aten=aten)],
            partitioner=[load("backends.xnnpack.partition.xnnpack_partitioner").XnnpackPartitioner(configs)],
            constant_methods={EXTRA_FILES: json.dumps(self._files)} if self._files else None,
            # Its own check for unknown ops would not say where they are.
            compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
        )
        module = edge.exported_program().graph_module
        check_kernels(module, self._runtime.operator_registry.operator_names)
        partitions, left = partitions_of(module), ops_of(module)
        self._content = edge.to_executorch().buffer
        return Lowered(self._content, partitions, left)

    @functools.cached_property
    def _program(self) -> Any:
        return self._runtime.load_program(self._content)

    def run(self, arguments: list[Any]) -> list[Any]:
        dense = tree_map_only(torch.Tensor, lambda x: x.detach().contiguous(), arguments)
        try:
            with contextlib.redirect_stderr(log := io.StringIO()):
                return list(self._program.load_method("forward").execute(dense))
        except RuntimeError as error:
            # The error holds only a code. The runtime logs its cause, after some notes about the CPU.
            causes = [line for line in log.getvalue().splitlines() if not line.startswith("[cpuinfo")]
            raise RuntimeError(" ".join([*causes[:1], str(error)])) from None
