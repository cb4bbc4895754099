"""Runs steps on a stand-in for a GPU, and prints the jobs that used it. It is a torch device that computes on the CPU
and, like CUDA, refuses to mix its tensors with the CPU's. It changes torch for good, so it gets a process of its own.
"""

import contextlib
import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from project import Project
from pteline import build
from pteline.ir import devices
from pteline.process.worker import call

_setup_privateuseone_for_python_backend("standin")
DEVICE, aten = torch.device("standin", 0), torch.ops.aten


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        layout = {"strides": local.stride(), "storage_offset": local.storage_offset(), "dtype": local.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, local.shape, device=DEVICE, **layout)
        tensor.local = local
        return tensor

    def __getitem__(self, index):
        indices = index if isinstance(index, tuple) else (index,)
        return super().__getitem__(tuple(tensor(i, device=DEVICE) if isinstance(i, list) else i for i in indices))

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


class OnStandIn(TorchDispatchMode):
    products = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        remote = {id(tensor.local): tensor for tensor in tensors if isinstance(tensor, Remote)}
        if remote and any(tensor.dim() and not isinstance(tensor, Remote) for tensor in tensors):
            assert operator is aten.copy_.default, f"{operator} mixes devices"
        is_remote = kwargs["device"].type == DEVICE.type if kwargs.get("device") else bool(remote)
        kwargs |= {"device": torch.device("cpu")} if kwargs.get("device") else {}
        OnStandIn.products += is_remote and operator in (aten.mm.default, aten.linear.default)
        args, kwargs = tree_map_only(Remote, lambda tensor: tensor.local, (args, kwargs))
        result = operator(*args, **kwargs)
        return (
            tree_map_only(torch.Tensor, lambda t: remote[id(t)] if id(t) in remote else Remote(t), result)
            if is_remote
            else result
        )


def tensor(data, *, device=None, plain=torch.tensor, **options):
    """torch's own would bypass the dispatch mode."""
    return plain(data, **options).to(DEVICE) if device == DEVICE else plain(data, device=device, **options)


def on_stand_in(function, arguments):
    """Compilers trace with dispatch modes of their own, and never use a GPU."""
    name, before = function.rpartition(":")[2], OnStandIn.products
    is_compiling = "lower" in name or "assemble" in name
    with contextlib.nullcontext() if is_compiling else OnStandIn(), torch.autograd.set_multithreading_enabled(False):
        call(function, arguments)
    if OnStandIn.products > before:
        print(f"\nused by {name}")


if __name__ == "__main__":
    devices._gpu, build.call, torch.tensor = lambda: DEVICE, on_stand_in, tensor
    Project(Path.cwd()).build_here(*sys.argv[1:])
