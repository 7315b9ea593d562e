"""The passes written in C++. They only gain speed, so without the extension they do nothing."""

import torch

from . import build


def cancel_requantization(module: torch.jit.ScriptModule) -> bool:
    """Drop a dequantize and quantize that lead back to the same quantized values."""
    return _apply("cancel_requantization", module)


def fuse_relu(module: torch.jit.ScriptModule) -> bool:
    """Fuse a trailing ReLU into the quantized op before it."""
    return _apply("fuse_relu", module)


def remove_copies(module: torch.jit.ScriptModule) -> bool:
    """Remove copies that alias analysis proves needless."""
    return _apply("remove_copies", module)


def _apply(name: str, module: torch.jit.ScriptModule) -> bool:
    library = build.load()
    if library is None:
        return False
    graphs = [module._c._get_method(method).graph for method in module._c._method_names()]
    changed = bool(getattr(library, name)(graphs))
    for graph in graphs if changed else ():
        graph.lint()
    return changed
