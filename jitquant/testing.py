"""Assertions that pin what quantization did to a model, for use in any test suite."""

import re
import textwrap
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch.jit import ScriptModule

from .metrics.output_error import total_noise
from .passes import Program, flatten, run
from .passes.backend import input_checks
from .passes.errors import ModelError
from .passes.ir import Constant, Node, namespaces, show_block, types
from .passes.ir.graph import GET_STATE
from .passes.ir.signatures import Argument
from .passes.lowering import guard_gradients
from .passes.quant.qparams import QMAX
from .passes.simplify.dead_code import remove_dead_code
from .reports.braces import op_of
from .reports.explanation import ExplainedOp, explain
from .reports.notable import notable_ops
from .reports.summary import plan_of
from .runtime.extras import require

__all__ = [
    "assert_graph",
    "assert_layers",
    "assert_op_counts",
    "assert_sqnr",
    "graph_text",
    "layer_text",
    "op_counts",
    "sqnr",
]

_QPARAM = re.compile(r"(?:^|_)(scale|zero_point|zp)(?:_i)?$")
_BITS = re.compile(r"\d+-bit weights")
_PACKED_ATTRIBUTES = {"packed": "packed", "for_one_row": "packed", "is_matrix": "has_vnni"}
_QUALIFIER = re.compile(r"__torch__\.(?:\w+\.)*")


def layer_text(result: ScriptModule) -> str:
    """One line for each layer of a result: its name and fused ops, then its precision and its kernel.

    Layers that stay in float are listed too, but not ops without weights that do. The text has no reasons and
    no measured figures, so new weights or new calibration data change it only if they change a decision.
    """
    explanation = explain(result)
    if explanation.dry_run:
        raise ModelError("This model is not quantized. Give the result of jitquant.quantize.")
    layers = {op.name: op.merged_into for op in notable_ops(list(plan_of(result).decisions.values()))}
    return _ascii("\n".join(_layer_line(op, layers[op.name]) for op in explanation.ops if op.name in layers))


def graph_text(model: ScriptModule | Program, method: str | None = None) -> str:
    """The graph of one method or of all, in a form that does not depend on the run or the machine.

    Tensors show only their dtype and shape. Scales, zero points and other computed numbers are
    hidden, so that new weights or new calibration data leave the text as it is.
    """
    program = _program(model, method)
    has_plain_integers = any(namespaces.is_declared(node.kind) for node in program.walk())
    for node in program.walk():
        _hide_computed_numbers(node, has_plain_integers)
        _hide_packed_weight(node)
    text = "\n\n".join(show_block(name, program.methods[name].body) for name in sorted(program.methods))
    return _ascii(_QUALIFIER.sub("", text))


def op_counts(model: ScriptModule | Program, method: str | None = None) -> Counter[str]:
    """How often each kind of op occurs, as in ``{"quantized::conv2d": 2}``."""
    return Counter(node.kind for node in _program(model, method).walk())


def sqnr(expected: Any, actual: Any) -> float:
    """The signal-to-noise ratio in decibels, over all float tensors in two results."""
    with torch.no_grad():
        error = total_noise(expected, actual)
    if not error.signal and not error.noise:
        raise ValueError("The expected result has no non-zero float values, so it has no SQNR.")
    return error.sqnr


def assert_layers(result: ScriptModule, expected: str, *, skip: int = 0) -> None:
    """Check ``layer_text`` against a triple-quoted literal, in the way of ``assert_graph``."""
    __tracebackhide__ = True
    _assert_text(layer_text(result), expected, skip + 1)


def assert_graph(
    model: ScriptModule | Program, expected: str, *, method: str | None = None, skip: int = 0
) -> None:
    """Check ``graph_text`` against a triple-quoted literal, which ``EXPECTTEST_ACCEPT=1`` rewrites.

    ``skip`` is the number of helper functions between the literal and this call.
    """
    __tracebackhide__ = True
    _assert_text(graph_text(model, method), expected, skip + 1)


def assert_op_counts(
    model: ScriptModule | Program, expected: Mapping[str, int], *, method: str | None = None
) -> None:
    """Check the kinds of op that ``expected`` names, and no others. A count of 0 forbids one."""
    __tracebackhide__ = True
    counts = op_counts(model, method)
    if wrong := [f"{counts[kind]} {kind}, not {n}" for kind, n in expected.items() if counts[kind] != n]:
        raise AssertionError(f"The graph has {'; '.join(wrong)}. All its ops: {dict(counts)}")
    # A name without its namespace would pass as absent.
    if bare := [kind for kind in expected if "::" not in kind]:
        raise ValueError(f"Name ops with their namespace, as in 'aten::{bare[0]}'.")


def assert_sqnr(expected: Any, actual: Any, at_least: float) -> None:
    """Check that two results agree to ``at_least`` decibels."""
    __tracebackhide__ = True
    if not (measured := sqnr(expected, actual)) >= at_least:
        raise AssertionError(f"The SQNR is {measured:.1f} dB, below {at_least:g} dB.")


def _assert_text(actual: str, expected: str, skip: int) -> None:
    __tracebackhide__ = True
    expecttest = require("expecttest", "testing")
    if actual != textwrap.dedent(expected).strip():
        expecttest.assert_expected_inline(actual + "\n", expected, skip=skip + 1)


def _ascii(text: str) -> str:
    """expecttest can write only ASCII back into a source file."""
    return text.encode("ascii", "backslashreplace").decode()


def _layer_line(op: ExplainedOp, merged_into: str | None) -> str:
    """Columns are not aligned, so that a change to one layer changes one line."""
    precision = ", ".join([op.precision, *_BITS.findall(op.rounding)])
    group = " + ".join([op.name, *map(op_of, op.fused)])
    how = f"merged into {merged_into}" if merged_into else precision
    return "  ".join(filter(None, (group, how, op.kernel)))


def _program(model: ScriptModule | Program, method: str | None) -> Program:
    """A private program. A module is frozen, which folds away the checks in torch's own layers."""
    if isinstance(model, Program):
        program = model.copy()
    elif isinstance(model, ScriptModule):
        program = flatten(model)
        run(program, ["freeze"])
    else:
        raise ModelError(f"Only a ScriptModule has a graph, and this is a {type(model).__name__}.")
    if method is not None:
        if method not in program.methods:
            raise ModelError(f"The model has no method {method!r}; it has {', '.join(program.methods)}.")
        program.methods = {method: program.methods[method]}
    _drop_guards(program)
    return program


class _Hidden(str):
    def __repr__(self) -> str:
        return f"<{self}>"


def _hide_computed_numbers(node: Node, has_plain_integers: bool) -> None:
    arguments = node.signature.arguments if node.signature else ()
    for index, value in enumerate(node.inputs):
        argument = arguments[index] if index < len(arguments) else None
        if isinstance(value, Constant) and (label := _label(value.data, argument, has_plain_integers)):
            node.set_input(index, Constant(_Hidden(label), value.type))


def _label(data: Any, argument: Argument | None, has_plain_integers: bool) -> str | None:
    if type(data) not in (int, float):
        return None
    if argument and (role := _QPARAM.search(argument.name)):
        return "scale" if role[1] == "scale" else "zero_point"
    if isinstance(data, float):
        # A number from the model's source has few digits, unlike a computed one.
        return None if float(f"{data:.4g}") == data else "float"
    # On plain uint8 tensors, zero points and limits enter ordinary arithmetic.
    is_operand = argument is not None and any(t.kind() == "NumberType" for t in types.parts(argument.type))
    return "level" if has_plain_integers and is_operand and 1 < data < QMAX else None


def _hide_packed_weight(node: Node) -> None:
    """Show a weight that is packed on load like any other."""
    if node.kind == "prim::GetAttr" and (label := _PACKED_ATTRIBUTES.get(node.attrs["name"])):
        holder = node.inputs[0]
        node.replace_with(Constant(_Hidden(label), node.output.type))
        if holder.made_by(GET_STATE) and not holder.users:
            holder.node.erase()


def _drop_guards(program: Program) -> None:
    """Drop what only refuses bad input or picks a weight's layout, as neither changes a result."""
    changed = False
    for node in program.walk():
        if input_checks.is_check(node):
            node.erase()
        elif (result := guard_gradients.unguarded(node)) is not None:
            node.replace_with(result)
        elif node.has_arg("qw") and (choice := node.arg("qw").made_by("prim::If")):
            choice.replace_with(Constant(_Hidden("packed"), choice.output.type))
        else:
            continue
        changed = True
    if changed:
        remove_dead_code(program)
