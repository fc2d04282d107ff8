"""A device that is not the CPU and yet has values, so that whole fits can run without a GPU.

Its tensors are those of torch's meta device. Each has a twin on the CPU, on which the operations
are done. It refuses what CUDA refuses: mixed devices, the CPU's generators, and NumPy.
"""

from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch

from ppmodels.estimators import training
from ppmodels.inference.model.tape import DispatchMode

aten, DEVICE = torch.ops.aten, torch.device("meta")
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
TAKE_A_SCALAR = {aten.masked_fill, aten.masked_fill_, aten.fill_, aten.where, *INDEXING}


class MixedDevices(BaseException):
    """No fallback of the library's may swallow it."""


def tensors_in(values):
    """torch's own functions for trees would take most of the time."""
    flat = (x for each in values for x in (each if isinstance(each, list | tuple) else [each]))
    return [x for x in flat if isinstance(x, torch.Tensor)]


def mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)(mapped(function, x) for x in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def check_devices(func, args, kwargs):
    name, tensors = func.overloadpacket, tensors_in([*args, *kwargs.values()])
    if name in INDEXING and args[0].is_meta:
        tensors = [args[0], *args[2:3]]  # indices may come from the CPU
    on_cpu = [x for x in tensors if not x.is_meta]
    if torch.Tag.pointwise in func.tags or name in TAKE_A_SCALAR:
        on_cpu = [x for x in on_cpu if x.ndim or (func._schema.is_mutable and x is args[0])]
    is_mixed = on_cpu and any(x.is_meta for x in tensors) and name is not aten.copy_
    if is_mixed or kwargs.get("generator") is not None:
        raise MixedDevices(f"{func} on {[(x.device.type, *x.shape) for x in tensors]}")


class Twins(DispatchMode):
    operations = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self.run(func, args, kwargs or {})

    def run(self, func, args, kwargs):
        here = [x for x in tensors_in([*args, *kwargs.values()]) if x.is_meta]
        if not here and kwargs.get("device") != DEVICE:
            return func(*args, **kwargs)
        check_devices(func, args, kwargs)
        self.operations += 1
        if torch.Tag.inplace_view in func.tags or func is aten.lift_fresh.default:
            return func(*args, **kwargs)
        options = {name: mapped(twin_of, value) for name, value in kwargs.items()}
        options |= {"device": torch.device("cpu")} if "device" in options else {}
        result = func(*mapped(twin_of, args), **options)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        if kwargs.get("device") not in (None, DEVICE):
            return result
        storages = {x.untyped_storage().twin._cdata: x.untyped_storage() for x in here}
        return mapped(lambda x: on_device(x, storages), result)


def twin_of(x):
    if not x.is_meta:
        return x
    layout = x.untyped_storage().twin, x.storage_offset(), x.shape, x.stride()
    return torch.empty(0, dtype=x.dtype).set_(*layout)


def on_device(twin, storages):
    if (storage := storages.get(twin.untyped_storage()._cdata)) is None:
        storage = torch.UntypedStorage(twin.untyped_storage().nbytes(), device=DEVICE)
        storage.twin = twin.untyped_storage()
    layout = storage, twin.storage_offset(), twin.shape, twin.stride()
    return torch.empty(0, dtype=twin.dtype, device=DEVICE).set_(*layout)


class KeepData(TorchFunctionMode):
    """torch drops Python's numbers on their way to the meta device, so they go by the CPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.new_tensor:
            own = {"dtype": args[0].dtype, "device": args[0].device}
            func, args, kwargs = torch.tensor, args[1:], own | kwargs
        is_new = func in (torch.tensor, torch.as_tensor) and not isinstance(args[0], torch.Tensor)
        if is_new and torch.device(kwargs.get("device") or "cpu") == DEVICE:
            return func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_meta:
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            parts = [torch.tensor(x) if isinstance(x, list | range) else x for x in parts]
            parts = [torch.from_numpy(x) if type(x).__name__ == "ndarray" else x for x in parts]
            values = [
                torch.as_tensor(x, dtype=args[0].dtype) if not isinstance(x, torch.Tensor) else x
                for x in args[2:]
            ]
            args = (args[0], tuple(parts), *values)
        return func(*args, **kwargs)


def other_modes(count=torch._C._len_torch_dispatch_stack):
    return sum(not isinstance(torch._C._get_dispatch_stack_at(k), Twins) for k in range(count()))


@contextmanager
def stand_in_gpu():
    """Within it, estimators take `device="meta"`. It counts the `operations` on that device."""
    with KeepData(), Twins() as twins, pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "check_backend", lambda *_: DEVICE)
        # A device is no mode: nothing may count it among those, or switch it off.
        patch.setattr(torch._C, "_len_torch_dispatch_stack", other_modes)
        patch.setattr(_python_dispatch, "_len_torch_dispatch_stack", other_modes)
        yield twins
