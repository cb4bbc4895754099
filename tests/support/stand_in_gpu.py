"""Runs calibrate and quantize on a stand-in for a GPU: a torch device that computes on the CPU and, like CUDA, refuses
to mix its tensors with the CPU's. It changes torch for good, so it gets a process of its own."""

import contextlib
import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from project import Project
from pteline.quant import calibration, quantizer

_setup_privateuseone_for_python_backend("standin")
DEVICE, aten = torch.device("standin", 0), torch.ops.aten


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        layout = {"strides": local.stride(), "storage_offset": local.storage_offset(), "dtype": local.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, local.shape, device=DEVICE, **layout)
        tensor.local = local
        return tensor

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
        OnStandIn.products += is_remote and operator is aten.mm.default
        args, kwargs = tree_map_only(Remote, lambda tensor: tensor.local, (args, kwargs))
        result = operator(*args, **kwargs)
        return (
            tree_map_only(torch.Tensor, lambda t: remote[id(t)] if id(t) in remote else Remote(t), result)
            if is_remote
            else result
        )


if __name__ == "__main__":
    calibration.best_device = quantizer.best_device = lambda: contextlib.nullcontext(DEVICE)
    request, out = Project(Path.cwd()).request(*sys.argv[2:]), Path(sys.argv[1])
    (statistics := out / "statistics").mkdir(parents=True)
    target = request.targets[0]
    with OnStandIn(), torch.autograd.set_multithreading_enabled(False):
        calibration.gather_statistics(
            statistics, request.checkpoint, request.calibration, request.config.calibration.tokens
        )
        (fisher := statistics / "fisher").mkdir()
        calibration.gather_fisher(fisher, request.checkpoint, statistics)
        quantizer.quantize(
            out,
            request.checkpoint,
            target.encodings,
            request.methods(target),
            statistics,
            fisher,
            target.choices,
            target.budget,
        )
    print(OnStandIn.products)
