"""Binds the user's samples to the parameters of an eager method."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader

from ..passes.errors import CalibrationError
from ..passes.notices import notify
from ..passes.program.structures import is_named_tuple, is_plain
from ..runtime.binding import Parameters
from ..runtime.calls import Call, by_method, each_sample, mismatch_error
from ..runtime.devices import accept_any_device
from ..runtime.distinct_shapes import DistinctShapes
from ..runtime.validation_set import spread
from .entry_points import Arguments, EntryPoint, eval_copy
from .recording import tensors_of

_SPREAD_EXAMPLES = 4
_Parameter = inspect.Parameter
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)


def entries_for(module: nn.Module, samples: Any) -> dict[str, EntryPoint]:
    """What to trace, from samples in any of the forms that ``quantize`` takes."""
    if callable(samples) and not isinstance(samples, Iterable):
        return {"forward": _entry(module, "forward", _calls_made_by(module, samples))}
    entries = {}
    for method, items in by_method(module, samples).items():
        if not (isinstance(method, str) and inspect.ismethod(getattr(module, method, None))):
            raise CalibrationError(
                f"The model has no method {method!r} to give samples to. Give a mapping from method name "
                "to samples, or a list of samples for forward."
            )
        signature = inspect.signature(getattr(module, method))
        has_labels = isinstance(items, DataLoader)
        calls = (_call(method, signature, sample, has_labels) for sample in each_sample(items))
        entries[method] = _entry(module, method, calls)
    return entries


def _calls_made_by(module: nn.Module, calibrate: Callable[[Any], Any]) -> list[Call]:
    clone, calls = accept_any_device(eval_copy(module), ["forward"]), []
    # The copy shares its parameters, so a function that moves its model must not move those.
    vars(clone).update(dict.fromkeys(("to", "cpu", "cuda"), lambda *args, **kwargs: clone))
    clone.register_forward_pre_hook(
        lambda _, args, kwargs: calls.append(Call("forward", args, kwargs).copy()),
        with_kwargs=True,
        prepend=True,
    )
    with torch.no_grad():
        calibrate(clone)
    return calls


def _call(method: str, signature: inspect.Signature, sample: Any, has_labels: bool) -> Call:
    """A sample is unpacked, unless only the method's sole required parameter can take it."""
    parameters = signature.parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in _VARIADIC]
    inputs = [name for name in signature.parameters if name != "labels" or name in required]
    args, kwargs = Parameters(inputs, required).unpack(sample, has_labels)
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        if len(required) == 1 and required[0] not in kwargs:
            return Call(method, (sample,), {})
    return Call(method, args, kwargs)


def _entry(module: nn.Module, method: str, calls: Iterable[Call]) -> EntryPoint:
    signature = inspect.signature(getattr(module, method))
    shapes, positional = DistinctShapes(), 0

    def bound() -> Iterator[Call]:
        nonlocal positional
        first = None
        for index, call in enumerate(calls):
            positional = max(positional, len(call.args))
            arguments = _by_name(signature, call, index)
            outline = tree_map(lambda x: "a tensor" if isinstance(x, Tensor) else x, arguments)
            first = outline if first is None else first
            if outline != first:
                raise CalibrationError(
                    f"Sample {index} is {outline}, but sample 0 is {first}. A trace takes the same arguments "
                    "each time, and only its tensors may vary."
                )
            shapes.add(Call(method, (), arguments))
            yield Call(method, (), arguments).copy()

    examples = [call.kwargs for call in (*spread(bound(), _SPREAD_EXAMPLES), *shapes.calls())]
    if not examples:
        raise CalibrationError(f"There are no samples to trace {method} on. Give at least one.")

    def function(clone: nn.Module, arguments: Arguments) -> Any:
        args, kwargs = _as_called(signature, arguments, positional)
        # Calling the module rather than its forward runs its hooks too.
        return (clone if method == "forward" else getattr(clone, method))(*args, **kwargs)

    _warn_of_skipped_parameters(method, signature, examples[0])
    return EntryPoint(function, examples)


def _warn_of_skipped_parameters(method: str, signature: inspect.Signature, given: Arguments) -> None:
    placed = [p.name for p in signature.parameters.values() if p.kind is _Parameter.POSITIONAL_OR_KEYWORD]
    for own, traced in zip(placed, given, strict=False):
        if own != traced and traced in placed and tensors_of(given[traced]):
            notify(
                f"The samples leave out {own}, so {traced} takes its place in the result's "
                f"{method}({', '.join(given)}). Pass arguments by name, or in that order."
            )
            return


def _by_name(signature: inspect.Signature, call: Call, index: int) -> Arguments:
    """The arguments in the order of the parameters. Those that ``*args`` takes are ``args_0`` and so on."""
    try:
        given = signature.bind(*call.args, **call.kwargs).arguments
    except TypeError as error:
        raise mismatch_error(index, call.method, signature.parameters, error) from error
    arguments: Arguments = {}
    for name, value in given.items():
        kind = signature.parameters[name].kind
        if kind is _Parameter.VAR_POSITIONAL:
            arguments |= {f"{name}_{position}": item for position, item in enumerate(value)}
        else:
            arguments |= value if kind is _Parameter.VAR_KEYWORD else {name: value}
    arguments = {name: dict(x) if isinstance(x, Mapping) else x for name, x in arguments.items()}
    for name, value in arguments.items():
        if fault := _why_untraceable(name, value):
            raise CalibrationError(
                f"In sample {index}, {name} {fault}. A traced model takes tensors, alone or in tuples, "
                'lists and dicts, and values that never change. A tokenizer needs return_tensors="pt".'
            )
    if not tensors_of(arguments):
        raise CalibrationError(f"Sample {index} holds no tensor. If it is text, give its tokenizer's output.")
    return arguments


def _why_untraceable(name: str, value: Any) -> str | None:
    if not (name.isidentifier() and name.isascii()):
        return "is not a name that TorchScript can give an argument"
    if is_named_tuple(value):
        return "is a named tuple"
    leaves = tree_leaves(value)
    if unsupported := [leaf for leaf in leaves if not (isinstance(leaf, Tensor) or is_plain(leaf))]:
        return f"holds a {type(unsupported[0]).__name__}"
    if isinstance(value, list | dict) and not (leaves and all(isinstance(x, Tensor) for x in leaves)):
        return f"is a {type(value).__name__} that does not hold only tensors"
    return None


def _as_called(signature: inspect.Signature, arguments: Arguments, count: int) -> tuple[list[Any], Arguments]:
    """The inverse of ``_by_name``. The first ``count`` go by position, as a hook sees only those."""
    kwargs = dict(arguments)
    return [kwargs.pop(name) for name in list(arguments)[:count]], kwargs
