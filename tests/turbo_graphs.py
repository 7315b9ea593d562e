"""Small models for the turbo target, and readers of their graphs and exported files."""

import torch
from sources import eager
from support import STATIC_INPUTS, batch_norm, decided, noise, reload, samples, sqnr
from torch import nn

import jitquant
from jitquant.driver import diagnosis, phases
from jitquant.passes import torchscript
from jitquant.testing import graph_text

IMAGES, OTHER_IMAGES = (2, 8, 6, 6), (3, 8, 10, 4)


def conv(inputs=8, outputs=8, size=3, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


def members():
    layers = {name: conv() for name in "abc"} | {name: conv(size=1) for name in "pqr"}
    others = {"norm": batch_norm(nn.BatchNorm2d, 8), "up": nn.ConvTranspose2d(8, 8, 2, 2)}
    return layers | others | {"wide": conv(16), "linear": nn.Linear(8, 8)}


def traced(body, **layers):
    source = "def forward(self, x):\n" + "".join(f"  {line}\n" for line in body.split("; "))
    return torchscript.trace(eager(source, **members() | layers), noise(*IMAGES))


def lowered(model, shape=IMAGES, other=OTHER_IMAGES, least=25, **options):
    """The result, once it has been held against the reference graph, and the float model at another shape."""
    data = samples(*shape, count=4)
    options = {"target": "turbo", "cost_model": False, **STATIC_INPUTS, **options}
    planned, tried = decided(model, data, **options)
    assert planned.plan.quantized_share("weight_bytes") in (None, 1)
    assert diagnosis.kernel_faults(planned, tried) == []
    result, x = reload(phases.finish(planned)), noise(*other)
    assert sqnr(model(x.clone()), result(x.clone())) > least
    return result


def calls(result):
    """The ops on tensors in order, but for those that restore the layout of the result."""
    lines = [line.partition(" = ")[2].partition("(")[0] for line in graph_text(result).splitlines()]
    kinds = [kind for kind in lines if kind.startswith("jitquant_turbo::") or kind in FLOAT_OPS]
    return " ".join(kind.removeprefix("jitquant_turbo::") for kind in kinds)


FLOAT_OPS = {
    f"aten::{name}" for name in "add mul relu silu mean adaptive_avg_pool2d cat linear conv2d".split()
}
GATE = "torch.sigmoid(self.q(F.silu(self.p({}))))"


def exported(result, inputs, folder):
    """The loaded file as a module, and the library's overloads that it calls."""
    jitquant.export_pt2(result, folder / "m.pt2", inputs)
    program = torch.export.load(folder / "m.pt2")
    nodes = [node for module in program.graph_module.modules() for node in module.graph.nodes]
    namespaces_and_ops = [str(node.target).partition(".")[::2] for node in nodes]
    return program.module(), {op for namespace, op in namespaces_and_ops if namespace == "jitquant_turbo"}


def overloads(names):
    return {f"{name}.exported" for name in names.split()}


@torch.no_grad()
def assert_same_bits(module, result, *args):
    torch.testing.assert_close(module(*args), result(*args), rtol=0, atol=0, equal_nan=True)
