"""A target from outside the package, whose one kernel takes symmetric weights in groups."""

import torch

from jitquant import extend

FOUR_BITS = extend.WeightFormat(4, 16)


def register_ops():
    def pack(levels, scale):
        return torch.cat([levels.float(), scale], 1)

    def unpack(packed):
        width = packed.size(1) // 17 * 16
        return packed[:, :width].to(torch.int8), packed[:, width:].contiguous()

    def gemm(x, packed, bias):
        levels, scale = unpack(packed)
        return torch.nn.functional.linear(x, levels * scale.repeat_interleave(16, 1), bias)

    library = torch.library.Library("grouped", "FRAGMENT")
    for function, schema in (
        (pack, "(Tensor levels, Tensor scale) -> Tensor"),
        (unpack, "(Tensor packed) -> (Tensor, Tensor)"),
        (gemm, "(Tensor x, Tensor packed, Tensor? bias) -> Tensor"),
    ):
        library.define(function.__name__ + schema)
        library.impl(function.__name__, function, "CompositeExplicitAutograd")
    return library


def target(received=None, version=1):
    """``received`` collects the weights that reach the kernel."""

    def linear(match):
        (weight,) = match.weights
        if received is not None:
            received.append(weight)
        arguments = (weight.levels, weight.scale)
        packed = match.packer.pack(match.build, "grouped::pack", *arguments, unpack="grouped::unpack")
        x = match.build.op("aten::contiguous", match.node.inputs[0])
        return match.build.op("grouped::gemm", x, packed, match.bias)

    return extend.Target(
        "grouped",
        {("linear", extend.Scheme.DYNAMIC): extend.Kernel("grouped::gemm", linear, formats=[FOUR_BITS])},
        saturates=False,
        bounds_pairs=False,
        namespaces=("grouped",),
        library=extend.Library("grouped kernels", register_ops, version),
    )
