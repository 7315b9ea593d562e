"""Uses an installed wheel as its users do. tools/check-install runs this with no compiler on the path."""

import shutil
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn

import jitquant
from jitquant.testing import assert_sqnr


def check(result: torch.jit.ScriptModule, kernel: str, model: nn.Module, x: torch.Tensor) -> None:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        # Torch itself warns of saving TorchScript.
        warnings.simplefilter("ignore")
        result.save(str(Path(folder, "result.pt")))
        loaded = jitquant.load(Path(folder, "result.pt"))
    assert kernel in str(loaded.graph), f"the result does not call {kernel}"
    assert_sqnr(model(x), loaded(x), 25)


def check_refusal() -> None:
    """A kernel refuses by a C++ exception, which must pass through LibTorch with its text."""
    try:
        torch.ops.jitquant_turbo.require_version(99)
    except (RuntimeError, ValueError) as error:
        assert "needs version 99 of the kernel library" in str(error), error
    else:
        raise AssertionError("the kernel did not refuse")


def main() -> None:
    assert shutil.which("c++") is None
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3)).eval()
    x = torch.randn(8, 3, 32, 32)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        turbo, default = (
            jitquant.quantize(model, [x], target=name, cost_model=False) for name in ("turbo", "auto")
        )
        turbo(x)
    check(turbo, "jitquant_turbo::convolution", model, x)
    check(default, "conv", model, x)
    check_refusal()
    qconfigs = {"": jitquant.get_default_qconfig(torch.backends.quantized.engine)}
    warnings.filterwarnings("ignore", "The C.. rewrites were skipped")
    check(jitquant.quantize_jit(model, qconfigs, lambda m, x: m(x), [x]), "quantized::conv2d", model, x)
    print(f"with no compiler, on torch {torch.__version__}: ok")


if __name__ == "__main__":
    with torch.no_grad():
        main()
