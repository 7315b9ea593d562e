"""Each rule of ``TensorFacts`` is run beside ATen, on every mix of ranks and dtypes that ATen accepts."""

import itertools
import warnings

import pytest
import torch
from sources import define
from support import after

from jitquant.passes import Program
from jitquant.passes.analysis.aliasing import Aliases
from jitquant.passes.analysis.tensors import TensorFacts
from jitquant.passes.ir import Block, Builder, Constant, signatures, types
from jitquant.passes.ir.data import Method
from jitquant.passes.ops import kinds, table
from jitquant.passes.ops.traits import Trait

RANK_RULES = {kind for (kind, _), op_def in table._ENTRIES.items() if op_def.rank}
DTYPE_RULES = {kind for (kind, _), op_def in table._ENTRIES.items() if op_def.dtype}
GIVES_AXES = {kind for (kind, _), op_def in table._ENTRIES.items() if op_def.has(Trait.GIVES_AXES)}

FLOATS = [torch.float32, torch.float64, torch.bfloat16]
DTYPES = [*FLOATS, torch.int64, torch.uint8, torch.bool, torch.complex64]


class Any:
    """Stands for a tensor of each of these shapes, in each dtype."""

    def __init__(self, *shapes, dtypes=DTYPES):
        self.tensors = [torch.ones(shape, dtype=dtype) for shape in shapes for dtype in dtypes]


def twos(*ranks, **options):
    return Any(*((2,) * rank for rank in ranks), **options)


X = Any((0,), *((2,) * rank for rank in range(6)))
A, B = twos(0, 2), twos(0, 1, 3)
VECTOR = twos(1, dtypes=FLOATS)
NUMBERS = (2, 0.5, True, 1j)
CASES = []


def case(op, *args, **kwargs):
    CASES.append((f"aten::{op}", args, kwargs))


for op in "relu relu6 hardtanh leaky_relu elu hardswish hardsigmoid sigmoid tanh silu gelu mish".split():
    case(op, X)
for op in "contiguous clone detach t squeeze mean".split():
    case(op, X)
for op in ("add", "sub", "mul", "div"):
    case(f"{op}.Tensor", A, B)
    for number in NUMBERS:
        case(f"{op}.Scalar", A, number)
for axes in (1, 2, 3):
    ones, image, weight = [1] * axes, twos(axes + 1, axes + 2), twos(axes + 2)
    case(f"conv{axes}d", image, weight)
    case(f"conv{axes}d.padding", image, weight, padding="valid")
    case(f"conv_transpose{axes}d" + (".input" if axes > 1 else ""), image, weight)
    for op in ("max_pool", "avg_pool", "adaptive_avg_pool", "upsample_nearest"):
        case(f"{op}{axes}d", X, ones)
    case(f"upsample_nearest{axes}d.vec", X, None, [2.0] * axes)
    case(f"upsample_{['linear', 'bilinear', 'trilinear'][axes - 1]}{axes}d", X, ones, False)
for dtype in (None, torch.float32, torch.float64):
    case("softmax.int", X, -1, dtype=dtype)
    case("mean", X, dtype=dtype)
    case("mean.dim", X, [-1], keepdim=True, dtype=dtype)
    case("to.prim_dtype", X, dtype)
case("mean.dim", X, [-1])
case("add.Tensor", A, A, alpha=2)
case("div.Tensor_mode", A, B, rounding_mode="floor")
case("div.Scalar_mode", A, 2.5, rounding_mode="trunc")
case("clamp", X, 0, 6)
case("clamp", X, max=0.5)
case("clamp.Tensor", A, B)
case("clamp.Tensor", A, max=B)
case("clamp.Tensor", twos(0, 1, dtypes=FLOATS), twos(0, 2, dtypes=FLOATS), twos(3, dtypes=FLOATS))
case("gelu", X, approximate="tanh")
case("upsample_bicubic2d", X, [3, 3], False)
case("__interpolate", X, 3, None)
case("linear", twos(1, 2, 3), twos(1, 2))
case("linear", twos(1, 2, 3, dtypes=FLOATS), twos(2, dtypes=FLOATS), twos(0, 1, 2, 4, dtypes=FLOATS))
case("matmul", twos(1, 2, 3), twos(1, 2, 3))
case("bmm", twos(3), twos(3))
case("embedding", twos(2), B)
# Batch norm takes integers only in an empty batch, which has no values for a rule to get wrong.
for batch in (twos(1, 2, 4), Any((0, 2), dtypes=FLOATS)):
    case("batch_norm", batch, VECTOR, None, torch.zeros(2), torch.ones(2), False, 0.1, 1e-5, False)
case("instance_norm", X, VECTOR, None, None, None, True, 0.1, 1e-5, False)
case("layer_norm", X, [2], VECTOR)
case("group_norm", X, 1, VECTOR)
case("dropout", X, 0.5, True)
case("pad", X, [1, 1], value=0.5)
case("pad", X, [1, 1], mode="reflect")
case("to.dtype", X, torch.float64)
case("to.other", A, B)
case("to.device", X, torch.device("cpu"), torch.int64)
case("to.dtype_layout", X, dtype=torch.bfloat16)
case("quantize_per_tensor", X, 0.1, 0, torch.quint8)
case("dequantize.self", X)
case("view", X, [-1, 1])
case("view.dtype", X, torch.int32)
case("reshape", X, [])
case("reshape", X, [1, -1, 1])
case("expand", X, [2, 2, 2])
case("permute", X, [1, 0])
case("flatten.using_ints", X)
case("flatten.using_ints", X, 1)
case("flatten.using_ints", X, -2)
case("flatten.using_ints", X, 0, 1)
case("unflatten.int", X, 0, [1, -1])
case("transpose.int", X, 0, -1)
case("squeeze.dim", X, 0)
case("unsqueeze", X, -1)
case("slice.Tensor", X, 0, 0, 1)
case("select.int", X, 0, 0)
case("narrow", X, 0, 0, 1)
case("cat", [Any((0,), (2,), (2, 2)), Any((0,), (2, 2))])
case("stack", [A, A])


def forms(op, args, kwargs):
    """The op, then its in-place form and its form with ``out``, where it has those."""
    kind, dot, overload = op.partition(".")
    yield op, args, kwargs
    if signatures.find(f"{kind}_{dot}{overload}"):
        yield f"{kind}_{dot}{overload}", args, kwargs
    out = signatures.find(f"{kind}.out")
    if out and out.arguments[:-1] == signatures.find(op).arguments:
        yield f"{kind}.out", args, kwargs | {"out": torch.empty(0, dtype=torch.float64)}


def instances(data):
    """Each way to put tensors in the place of ``Any``."""
    if isinstance(data, Any):
        return data.tensors
    if isinstance(data, dict):
        return [dict(zip(data, items, strict=True)) for items in instances(list(data.values()))]
    if isinstance(data, list | tuple):
        return [type(data)(items) for items in itertools.product(*map(instances, data))]
    return [data]


def by_aten(op, args, kwargs):
    name, _, overload = op.removeprefix("aten::").partition(".")
    args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    try:
        return getattr(getattr(torch.ops.aten, name), overload or "default")(*args, **kwargs)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None


def by_rules(op, args, kwargs, hidden):
    """The facts, the node, and what each parameter holds. The tensors in ``hidden`` are not constants."""
    body = Block(types.TENSOR for _ in hidden)
    parameters = {id(tensor): value for tensor, value in zip(hidden, body.parameters, strict=True)}
    args, kwargs = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda tensor: parameters.get(id(tensor)) or Constant(tensor), (args, kwargs)
    )
    node = Builder(body.end).invoke(op, *args, **kwargs)
    aliases = Aliases(Program("Case", {"forward": Method(None, body)}, {}))
    return TensorFacts(aliases, body.walk()), node, dict(zip(body.parameters, hidden, strict=True))


def claims(op, args, kwargs):
    """Each thing that the rules say of this call, and whether ATen bears it out."""
    if (result := by_aten(op, args, kwargs)) is None:
        return
    tensors = [leaf for leaf in torch.utils._pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    for hidden in ([], tensors[:1], tensors[1:]):
        facts, node, given = by_rules(op, args, kwargs, hidden)
        for value, tensor in {**given, node.output: result}.items():
            if (rank := facts.rank(value, node)) is not None:
                yield "rank", rank == tensor.dim()
            elif facts.least_rank(value, node):
                yield "axes", tensor.dim() > 0
            if (dtype := facts.dtype(value, node)) is not None:
                yield "dtype" if value is node.output else "operand's dtype", dtype == tensor.dtype
        for value, tensor in given.items():
            if facts.rank_root(node.output) is value:
                yield "rank", tensor.dim() == result.dim()
            if facts.same_dtype(value, node.output, node):
                yield "dtype", tensor.dtype == result.dtype


def shown(data):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", data)


@pytest.mark.parametrize("kind", sorted({*RANK_RULES, *DTYPE_RULES, *GIVES_AXES}))
def test_each_rule_agrees_with_aten(kind):
    """A rule without a case fails too, as it is never seen to say anything."""
    said, wrong = set(), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op, *arguments in (form for c in CASES if c[0].partition(".")[0] == kind for form in forms(*c)):
            for args, kwargs in instances(arguments):
                for claim, holds in claims(op, args, kwargs):
                    said |= {claim} if kinds.functional(op) == op else set()
                    wrong += [] if holds else [(claim, op, shown(args), shown(kwargs))]
    assert not wrong, wrong[:5]
    for claim, ruled in (("rank", RANK_RULES), ("dtype", DTYPE_RULES), ("axes", GIVES_AXES)):
        assert claim in said or kind not in ruled, f"no case makes the {claim} rule speak"


def rank_of_result(body):
    program = after(define(f"def forward(self, x, y, flag: bool):\n  {body}"))
    end = program.methods["forward"].body.end
    return TensorFacts(Aliases(program), program.walk()).rank(end.inputs[0], end)


@pytest.mark.parametrize(
    ("body", "rank"),
    [
        ("if x.dim() != 3:\n    raise ValueError()\n  return x.relu()", 3),
        ("z = x.relu()\n  assert z.dim() == 3\n  return x", 3),
        ("if flag:\n    assert x.dim() == 3\n  return x", None),
        ("assert x.dim() == 3\n  x.unsqueeze_(0)\n  return x.relu()", None),
        ("z = x.relu()\n  x.unsqueeze_(0)\n  assert x.dim() == 3\n  return z", None),
        ("z = x.view(2, 2)\n  [z][0].squeeze_()\n  return z", None),
        ("z = x.view(2, 2).clone()\n  torch.add(y, y, out=z)\n  return z", None),
        ("sizes = [x.size(0), 2]\n  sizes.append(1)\n  return x.view(sizes)", None),
        ("return x.view(2, 2).clamp(min=y if flag else None)", None),
    ],
)
def test_a_rank_is_known_only_where_it_holds(body, rank):
    assert rank_of_result(body) == rank
