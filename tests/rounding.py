"""How far rounding can move a float program's results, found without jitquant.

The program runs eagerly, and every result, layer input and weight is rounded to 8 bits over the range
that it had in calibration. No plan rounds in more places, so one that errs by several times as much
has a fault. Each run draws its steps anew, every other one clips outliers and shifts biases,
and the worst sets the bound.
"""

import inspect
import random

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

SOURCE_FILE = "<program>"
# A result may err this many times as much as the worst of so many runs.
MARGIN, RUNS = 3.0, 32

_LAYERS = {"linear", "matmul", *(f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3))}
_NORMS = {"batch_norm", "layer_norm", "group_norm", "instance_norm"}
# Any other op may hold its result in its operand's steps, as a mean or a ReLU does.
_RANGED_ALONE = {*_LAYERS, *_NORMS, "mul", "div"}
# The range of least squared error may leave out an op's few farthest results.
_SEARCHED = {*_RANGED_ALONE, "add", "cat", "stack", "hardswish", "silu", "gelu", "elu"}
_VALUES_PER_OUTLIER = 2000
_FIXED_RANGES = {"sigmoid": (0.0, 1.0), "hardsigmoid": (0.0, 1.0), "tanh": (-1.0, 1.0)}
# A weight's scale must hold the sum of two, in 127 levels each way.
_WEIGHT_STEPS = 127 / 2


class Rounding(TorchFunctionMode):
    """Notes each op's range until it is given a ``seed``, and rounds from then on."""

    def __init__(self, levels=255):
        super().__init__()
        self.levels, self.random, self.trims = levels, None, False
        self.ranges, self.trimmed, self.storages = {}, {}, WeakIdKeyDictionary()

    def seed(self, seed):
        self.random, self.trims = random.Random(seed), seed % 2 == 1
        return self

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs, site = function.__name__, kwargs or {}, _call_site()
        if site is None:
            return function(*args, **kwargs)
        if name in _LAYERS:
            operand = args[0].clone()
            self.round(operand, (site, name, "operand"), (), is_searched=True)
            args = (operand, self.rounded_weight(args[1]), *args[2:])
        y = function(*args, **kwargs)
        if not (isinstance(y, torch.Tensor) and y.is_floating_point() and y.numel()):
            return y
        operands = [x.untyped_storage() for x in _tensors(args)]
        is_write = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        if is_write or not any(y.untyped_storage() is storage for storage in operands):
            shared = [] if name in _RANGED_ALONE else [self.storages.get(storage, ()) for storage in operands]
            self.round(y, (site, name), _FIXED_RANGES.get(name) or sum(shared, ()), name in _SEARCHED)
        if name in _LAYERS and self.trims:
            # A corrected bias shifts a layer's results, even those that were exactly zero.
            low, high = self.ranges[site, name]
            y.data.add_(self.random.uniform(-1, 1) * (high - low) / self.levels)
        return y

    def round(self, y, site, covered, is_searched):
        """In place and unseen by autograd, so that views, strides and gradients stay as they are."""
        is_expanded = any(size > 1 and stride == 0 for size, stride in zip(y.shape, y.stride(), strict=True))
        if is_expanded or not y.numel():
            return
        if self.random is None or site not in self.ranges:
            values = y.data.nan_to_num(0, 0, 0).flatten()
            self.ranges[site] = _span(*values.aminmax(), *covered, *self.ranges.get(site, ()))
            rank = 2 + len(values) // _VALUES_PER_OUTLIER if len(values) > 100 else 1
            inner = (values.topk(rank, largest=largest).values[-1] for largest in (False, True))
            self.trimmed[site] = _span(*inner, *self.trimmed.get(site, ()))
        low, high = self.storages[y.untyped_storage()] = self.ranges[site]
        if self.random is not None and high > low:
            step = self.jitter() * (high - low) / self.levels
            limits = self.trimmed[site] if is_searched and self.trims else (low, high)
            y.data.clamp_(*limits).div_(step).round_().mul_(step)

    def rounded_weight(self, weight):
        if self.random is None:
            return weight
        step = self.jitter() * float(weight.detach().abs().max()) / _WEIGHT_STEPS
        return weight.detach().div(step).round_().mul_(step)

    def jitter(self):
        return self.random.uniform(0.9, 1.2)


def _span(*values):
    """The least range that holds the values and zero."""
    return min(0.0, *map(float, values)), max(0.0, *map(float, values))


def _call_site():
    """The instruction of the program that is running, if one is."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename != SOURCE_FILE:
        frame = frame.f_back
    return frame and (frame.f_code.co_name, frame.f_lasti)


def _tensors(args):
    items = (item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg]))
    return [item for item in items if isinstance(item, torch.Tensor)]


def _errors(want, got):
    """The root mean square error, and the largest."""
    error = (want - got).detach().double().abs()
    return torch.stack([error.square().mean().sqrt(), error.max()]).nan_to_num(torch.inf)


def beyond_rounding(expected, actual, rounded):
    """A message for each tensor of ``actual`` that is farther from ``expected`` than rounding explains.

    Both map names to tensors, as does ``rounded(seed)``, which is called only as often as need be.
    """
    problems, errors = [], {}
    for name, got in actual.items():
        want = expected[name]
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            problems.append(f"{name} is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}")
        elif want.numel() and want.isfinite().all():
            errors[name] = _errors(want, got)
    # Float arithmetic rounds too.
    bounds = {name: 1e-5 * expected[name].detach().abs().max().double().expand(2) + 1e-6 for name in errors}
    for seed in range(RUNS):
        errors = {name: error for name, error in errors.items() if (error > bounds[name]).any()}
        if not errors:
            break
        run = rounded(seed)
        for name in errors.keys() & run.keys():
            bounds[name] = torch.maximum(bounds[name], MARGIN * _errors(expected[name], run[name]))
    for name, error in errors.items():
        if (error > bounds[name]).any():
            found, allowed = (f"{pair[0]:.3g} (at most {pair[1]:.3g})" for pair in (error, bounds[name]))
            problems.append(f"{name} is off by {found}, and rounding explains {allowed}")
    return problems
