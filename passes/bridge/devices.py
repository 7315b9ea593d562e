"""Brings an archive that was made on a GPU to the CPU."""

import torch

from .source import Source


def name_only_the_cpu(model: torch.jit.ScriptModule) -> None:
    """Edit a model that has not run yet. Loading moves tensors, but not the devices in a trace's code."""
    for member in Source(model).modules():
        for method in member.module._method_names():
            for node in member.module._get_method(method).graph.findAllNodes("prim::Constant"):
                if node.output().type().kind() == "DeviceObjType" and node.s("value") != "meta":
                    node.s_("value", "cpu")
