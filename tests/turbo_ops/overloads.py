"""Lists what the kernel library has registered."""

import torch


def all_overloads():
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace == "jitquant_turbo":
            name, _, overload = name.partition(".")
            yield getattr(getattr(torch.ops.jitquant_turbo, name), overload or "default")
