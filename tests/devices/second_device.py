"""A second device for machines that have no GPU, made of torch's PrivateUse1 backend.

Its tensors lie in ordinary memory and run the CPU's kernels. As on a GPU, an op refuses to mix them with
CPU tensors, and they cannot be quantized. Importing this changes torch for the whole process.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from jitquant.passes.bridge import introspection
from jitquant.passes.bridge.assembler import SlotRole
from jitquant.passes.ir.data import tensors_in

_setup_privateuseone_for_python_backend("second")
DEVICE, CPU = torch.device("second", 0), torch.device("cpu")

aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_CROSS_DEVICES = {aten._copy_from, aten.index, aten._index_put_impl_}
_TAKE_CPU_SCALARS = {"add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge", "pow", "fill", "where"}
_TAKE_CPU_SCALARS |= {"remainder", "floor_divide", "masked_fill", "bitwise_right_shift", "bitwise_and"}
# A storage that is made from an address does not own its memory.
_memory = []


def _storage_on(device, storage):
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())


def _point(tensor, storage, offset, size, stride=()):
    """Torch lets a tensor take only a storage of its own device, so the first is made without one."""
    return aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KERNEL, tensor, storage, offset, size, stride
    )


def _on_host(x):
    if x.device.type == "cpu":
        return x
    storage = _storage_on(CPU, x.untyped_storage())
    if not x.numel():
        return torch.empty(x.shape, dtype=x.dtype)
    return torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())


def _on_device(x, into=None):
    assert not x.is_quantized, "the device has no quantized tensors"
    _memory.append(x.untyped_storage())
    into = torch._C._acc.create_empty_tensor((0,), x.dtype) if into is None else into
    return _point(into, _storage_on(DEVICE, x.untyped_storage()), x.storage_offset(), x.shape, x.stride())


def _run(op, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if op.overloadpacket not in _CROSS_DEVICES:
        takes_scalars = op.overloadpacket.__name__.rstrip("_") in _TAKE_CPU_SCALARS
        if any(x.is_cpu and (x.dim() or not takes_scalars) for x in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device in {op}")
    hosts = {id(x): _on_host(x) for x in tensors}
    args, kwargs = tree_map_only(torch.Tensor, lambda x: hosts[id(x)], (args, kwargs))
    args, kwargs = tree_map_only(torch.device, lambda _: CPU, (args, kwargs))
    # Python is given a number where C++ had wrapped one in a tensor.
    is_wrapped = len(args) > 1 and op._schema.arguments[1].type == torch._C.TensorType.get()
    if is_wrapped and isinstance(args[1], int | float):
        args = (args[0], torch.tensor(args[1], dtype=torch.result_type(*args[:2])), *args[2:])
    given = {id(hosts[id(x)]): x for x in tensors}

    def returned(result):
        if (own := given.get(id(result))) is None:
            return _on_device(result)
        if own.is_cpu:
            raise RuntimeError(f"{op} cannot write to a CPU tensor")
        return own if own.shape == result.shape else _on_device(result, own)

    return tree_map_only(torch.Tensor, returned, op(*args, **kwargs))


def _copy(source, destination, non_blocking=False):
    _on_host(destination).copy_(_on_host(source))
    return destination


def _resize(x, size, memory_format=None):
    return _on_device(_on_host(x).clone().resize_(size, memory_format=memory_format), x)


def _gru_cell(from_input, from_state, state, input_bias, state_bias):
    """Only GPUs have this op."""
    inputs, states = (from_input + input_bias).chunk(3, 1), (from_state + state_bias).chunk(3, 1)
    reset, update = ((inputs[gate] + states[gate]).sigmoid() for gate in range(2))
    return (inputs[2] + reset * states[2]).tanh().lerp(state, update), state.detach()


_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
for _name, _kernel in {
    "_copy_from": _copy,
    "resize_": _resize,
    "set_.source_Storage_storage_offset": _point,
    "convolution_overrideable": lambda *args: _run(aten.convolution.default, *args),
    "convolution_backward_overrideable": lambda grad, x, weight, *rest: _run(
        aten.convolution_backward.default, grad, x, weight, [weight.size(0)], *rest
    ),
}.items():
    _kernels.impl(_name, _kernel, "PrivateUse1")
_kernels.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
for _view in (aten.view.default, aten.as_strided.default, aten._reshape_alias.default, aten.unfold.default):
    _kernels.impl(_view, lambda *args, op=_view: op.redispatch(_CPU_KERNEL, *args), "PrivateUse1")


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """The device has no allocator, which a deep copy would ask."""
    if storage.device.type != DEVICE.type:
        return clone(storage)
    _memory.append(clone(_storage_on(CPU, storage)))
    return _storage_on(DEVICE, _memory[-1])


def _apply(model, convert, recurse=True):
    """Torch moves a compiled module's parameters in place, which it can do only for its own devices."""
    twins = {x: convert(x.detach()).requires_grad_(x.requires_grad) for x in model.parameters()}
    for module in model.modules():
        for name, slot in introspection.attributes(module).items():
            if slot.role is SlotRole.BUFFER and slot.value is not None:
                module._c.setattr(name, convert(slot.value))
            elif any(x in twins for x in tensors_in(slot.value)):
                module._c.setattr(name, tree_map_only(torch.Tensor, lambda x: twins.get(x, x), slot.value))
    return model


torch.UntypedStorage.clone, torch.jit.RecursiveScriptModule._apply = _clone_storage, _apply
