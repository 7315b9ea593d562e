import random
from types import SimpleNamespace

import pytest
import torch

from jitquant.passes.ops.derivations import chosen_by_kernel
from jitquant.passes.quant.qparams import QParams


@pytest.mark.parametrize("name", ["add", "mul"])
def test_the_qparams_of_arithmetic_with_a_number_are_those_of_torchs_kernel(name):
    draw = random.Random(0)
    for _ in range(500):
        operand = QParams(10 ** draw.uniform(-4, 1), draw.choice([0, 255, draw.randrange(256)]))
        number = draw.choice([0, 3, -2, draw.gauss(0, 1), draw.gauss(0, 100), 2.5 * operand.scale])
        probe = torch.quantize_per_tensor(torch.zeros(1), operand.scale, operand.zero_point, torch.quint8)
        result = getattr(torch.ops.quantized, f"{name}_scalar")(probe, number)
        node = SimpleNamespace(kind=f"aten::{name}", const={"other": number}.get)
        assert chosen_by_kernel(node, operand) == QParams(result.q_scale(), result.q_zero_point())
