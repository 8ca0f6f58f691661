"""Find device mistakes without a device. This is no GPU run: all memory and work are the CPU's.

A storage that is put on `DEVICE` is tagged. Ops then refuse what torch refuses between a GPU and
the host, code takes its `is_cpu=False` branches, and each wait for the device is recorded.
"""

import traceback
from contextlib import contextmanager
from functools import partial, wraps
from weakref import WeakKeyDictionary

import pytest
import torch
from torch._C import TensorBase
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from rlfuse.backends import _select

DEVICE, HOST = torch.device("cpu", 1), torch.device("cpu")
_EITHER = "either"  # made inside torch, which can't pass DEVICE on
_FACTORIES = (
    *("arange", "as_tensor", "empty", "eye", "full", "linspace", "ones", "tensor", "zeros"),
    *("rand", "randint", "randn", "randperm"),
)
_READS = {"_local_scalar_dense", "allclose", "equal"}
_SIZED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class SimulatedGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.syncs = []  # each one's cause and line
        self._places = WeakKeyDictionary()

    def place(self, tensor):
        return self._places.get(tensor.untyped_storage(), HOST)

    def put(self, tensor, place):
        self._places[tensor.untyped_storage()] = place
        return tensor

    def sync(self, cause):
        frames = (x for x in reversed(traceback.extract_stack()) if x.filename != __file__)
        frame = next(x for x in frames if "/torch/" not in x.filename)
        self.syncs.append(f"{cause} at {frame.filename}:{frame.lineno}")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.overloadpacket.__name__
        inputs = _tensors((args, kwargs))
        places = {self.place(x) for x in inputs}
        if DEVICE in places:
            self._check(name, args, kwargs, inputs)
        on_host = places == {HOST} or any(x.dim() and self.place(x) == HOST for x in inputs)
        place = DEVICE if DEVICE in places else HOST if on_host else _EITHER
        if kwargs.get("device") == DEVICE:
            place, kwargs["device"] = DEVICE, HOST
        out = func(*args, **kwargs)
        known = [x.untyped_storage() for x in inputs]
        for x in _tensors(out):
            if self.place(x) == _EITHER or not any(x.untyped_storage() is y for y in known):
                self.put(x, place)
        return out

    def _check(self, name, args, kwargs, inputs):
        if name == "copy_":
            crosses = {self.place(x) for x in args[:2]} == {DEVICE, HOST}
            if crosses and args[1].dim() and not any(args[2:]):
                self.sync("copy_")
            return
        if name in _INDEXING and self.place(args[0]) == DEVICE:
            indices = _tensors(args[1])
            if any(x.dtype == torch.bool or self.place(x) == HOST for x in indices):
                self.sync(name)
            inputs = [x for x in inputs if not any(x is index for index in indices)]
        unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
        if name in _READS or name in _SIZED_BY_VALUES or unsized:
            self.sync(name)
        written = name.endswith("_") and self.place(inputs[0]) == HOST
        if written or any(x.dim() and self.place(x) == HOST for x in inputs):
            raise RuntimeError(f"{name} got tensors on both the GPU and the CPU")


@contextmanager
def simulated_gpu(default=HOST):
    """`default` is the device of tensors that name none."""
    gpu, is_open = SimulatedGpu(), True
    _device_constructors()  # `with torch.device` remembers them, and must get the real ones

    def on_gpu(tensor):
        place = gpu.place(tensor)
        return not tensor.is_meta and (default if place == _EITHER else place) == DEVICE

    def to(tensor, *args, copy=False, **options):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **options)
        if args and isinstance(args[0], torch.Tensor):
            device = args[0].device
        how = {"dtype": dtype, "memory_format": layout or torch.preserve_format}
        if device is None or device.type == "meta" or (device == DEVICE) == on_gpu(tensor):
            return TensorBase.to(tensor, device=device and device.type, copy=copy, **how)
        if not non_blocking:
            gpu.sync("a download" if on_gpu(tensor) else "an upload")
        return _Move.apply(tensor, gpu, DEVICE if device == DEVICE else HOST).to(**how)

    def make(factory, *args, device=None, **options):
        if not is_open:  # a module that was imported meanwhile may have kept this function
            return factory(*args, device=device, **options)
        given = args[0] if isinstance(args and args[0], torch.Tensor) else None
        if given is not None and factory.__name__ in ("tensor", "as_tensor"):
            return factory(given, *args[1:], **options).to(device or given.device)
        there = torch.device(default if device is None else device) == DEVICE
        made = factory(*args, **options, device=None if there else device)
        if there and factory.__name__ in ("tensor", "as_tensor"):
            gpu.sync("an upload")
        return gpu.put(made, DEVICE if there else HOST)

    def tolist(tensor):
        if on_gpu(tensor):
            gpu.sync("tolist")
        with _disable_current_modes():
            return TensorBase.tolist(tensor)

    def numpy(tensor, **options):
        if on_gpu(tensor):
            raise TypeError("a GPU tensor can't be converted to numpy")
        with _disable_current_modes():
            return TensorBase.numpy(tensor, **options)

    members = {"to": to, "cpu": lambda x: x.to(HOST), "tolist": tolist, "numpy": numpy}
    members["device"] = property(lambda x: DEVICE if on_gpu(x) else TensorBase.device.__get__(x))
    members["is_cpu"] = property(lambda x: x.device == HOST)
    members["new_tensor"] = lambda x, data, **options: torch.tensor(
        data, **{"dtype": x.dtype, "device": x.device} | options
    )
    members["is_cuda"] = property(on_gpu)
    with pytest.MonkeyPatch.context() as patch, gpu:
        for name, member in members.items():
            patch.setattr(torch.Tensor, name, member, raising=False)
        for name in _FACTORIES:
            real = getattr(torch, name)
            patch.setattr(torch, name, wraps(real)(partial(make, real)))
        resolve = _select._resolve
        patch.setattr(_select, "_resolve", lambda *x: _with_checks(gpu, *resolve(*x)))
        try:
            yield gpu
        finally:
            is_open = False


def moved(x, device):
    """A tensor, or a dict or record of them."""
    if isinstance(x, torch.Tensor):
        return x.to(device)
    if isinstance(x, dict):
        return {name: moved(part, device) for name, part in x.items()}
    return type(x)(**moved(vars(x), device)) if hasattr(x, "__dict__") else x


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, gpu, place):
        ctx.back = gpu, gpu.place(tensor)
        return gpu.put(tensor.clone(), place)

    @staticmethod
    def backward(ctx, grad):
        return _Move.apply(grad, *ctx.back), None, None


def _with_checks(gpu, name, backend):
    """A kernel takes pointers, so all of its tensors must be on one device."""

    def run(kernel, *args, **options):
        if {gpu.place(x) for x in _tensors((args, options))} >= {DEVICE, HOST}:
            raise RuntimeError(f"{kernel} got tensors on both the GPU and the CPU")
        with _disable_current_modes():
            return getattr(backend, kernel)(*args, **options)

    class Checked:
        def __getattr__(self, kernel):
            return partial(run, kernel)

    return name, backend if name == "reference" else Checked()


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and not x.is_meta]
