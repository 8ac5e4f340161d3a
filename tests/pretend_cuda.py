"""A pytest plugin that holds the processor to CUDA's rules.

    python -m pytest -p tests.pretend_cuda -m gpu

All values stay on the processor. A tensor is "on the GPU" if its storage carries a mark, which
passes from a function's arguments to its results. Calls that CUDA would refuse raise an error, and
a captured graph is replayed from a recording. A pass says nothing of kernels, streams, autocast or
speed. Importing this patches PyTorch for good, partly in private places.
"""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch
import torch._dynamo  # Both must be loaded before there seems to be a GPU.
import torchvision  # noqa: F401
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
MOVES = {"to", "cpu", "cuda", "type_as"}
MAY_MIX_DEVICES = {"copy_", "backward", "grad", "view_as", "expand_as", "__set__"}
MAY_MIX_DEVICES |= {"_has_compatible_shallow_copy_type", "__getitem__", "__setitem__"}
WAIT_FOR_THE_GPU = {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select"}
WAIT_FOR_THE_GPU |= {"_unique2", "bincount", "lift_fresh"}


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def on_gpu(tensor):
    return hasattr(storage_of(tensor), "on_gpu")


def put_on_gpu(values):
    for tensor in tensors_in(values):
        if (storage := storage_of(tensor)) is not None:
            storage.on_gpu = True


def is_gpu(device):
    return torch.device(device).type == GPU.type


class Generator(torch.Generator):
    """A generator that remembers the device that it was asked for."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.asked = GPU if is_gpu(device) else HOST

    @property
    def device(self):
        return self.asked


class Graph(TorchDispatchMode):
    """Records the kernels of a capture, and runs them again into the same tensors."""

    capturing = False

    def __init__(self):
        super().__init__()
        self.kernels, self.replays = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        indices = tensors_in(args[1]) if name in ("index", "index_put", "index_put_") else []
        if name in WAIT_FOR_THE_GPU or any(index.dtype == torch.bool for index in indices):
            raise RuntimeError(f"{name} waits for the GPU, which a capture forbids.")
        results = func(*args, **kwargs)
        if not func.is_view and func.namespace != "profiler":
            self.kernels.append((func, args, kwargs, tensors_in(results)))
        return results

    def replay(self):
        self.replays += 1
        if self.replays == 1:  # Unlike a real capture, ours has run the kernels once already.
            return
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for func, args, kwargs, results in self.kernels:
                for kept, fresh in zip(results, tensors_in(func(*args, **kwargs)), strict=True):
                    if kept.data_ptr() != fresh.data_ptr():
                        kept.copy_(fresh)


@contextmanager
def capture(graph, **_):
    Graph.capturing = True
    try:
        with graph:
            yield
    finally:
        Graph.capturing = False


def move(name, tensor, *targets, device=None, dtype=None, copy=False, **options):
    """`Tensor.to` and its kin. A change of device is a copy."""
    device = {"cpu": HOST, "cuda": GPU}.get(name, device)
    for target in targets:
        if isinstance(target, Tensor):
            device, dtype = GPU if on_gpu(target) else HOST, target.dtype
        elif isinstance(target, torch.dtype):
            dtype = target
        elif isinstance(target, str | torch.device):
            device = target
    to_gpu = on_gpu(tensor) if device is None else is_gpu(device)
    crosses = to_gpu != on_gpu(tensor)
    if crosses and Graph.capturing:
        raise RuntimeError("A capture forbids copies between the host and the GPU.")
    moved = tensor.to(dtype or tensor.dtype, copy=copy or crosses, **options)
    if to_gpu:
        put_on_gpu(moved)
    return moved


def runs_on_gpu(name, args, kwargs):
    """Where a call runs, unless CUDA would refuse its mix of devices."""
    given = tensors_in((args, kwargs))
    any_on_gpu = any(map(on_gpu, given))
    if name in ("__getitem__", "__setitem__"):
        indices = tensors_in(args[1])
        if not on_gpu(args[0]) and any(on_gpu(index) and index.ndim for index in indices):
            raise RuntimeError("A tensor on the host takes no indices on the GPU.")
        if on_gpu(args[0]) and Graph.capturing and not all(map(on_gpu, indices)):
            raise RuntimeError("A capture forbids indices on the host.")
    if name in ("__getitem__", "__setitem__", "copy_"):
        return on_gpu(args[0])
    if any_on_gpu and name not in MAY_MIX_DEVICES:
        on_host = [tensor for tensor in given if not on_gpu(tensor) and tensor.numel()]
        in_place = name.endswith("_") and not name.endswith("__")
        # A single number on the host may be read, but not written.
        if any(tensor.ndim or (in_place and tensor is given[0]) for tensor in on_host):
            raise RuntimeError(f"{name} got tensors on the host and on the GPU.")
    return any_on_gpu


def refuse_backward(_):
    raise RuntimeError("cuDNN runs an RNN backward only in training mode.")


DRAWS = {"rand", "randn", "rand_like", "randn_like", "randint", "randperm", "multinomial"}
DRAWS |= {"normal", "normal_", "uniform_", "exponential_", "bernoulli", "bernoulli_", "dropout"}
global_generator = torch.Generator()


@contextmanager
def gpu_draws():
    """Draw from the GPU's global generator, and leave the host's as it was."""
    host = torch.get_rng_state()
    torch.default_generator.set_state(global_generator.get_state())
    try:
        yield
    finally:
        global_generator.set_state(torch.get_rng_state())
        torch.default_generator.set_state(host)


class CudaRules(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__" and on_gpu(args[0]):
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(func.__self__, "__name__", "")) in answers:
                return answers[attribute]
        if name == "_parse_to":
            return func(*args, **kwargs)
        if name in MOVES:
            return move(name, *args, **kwargs)
        if name in ("numpy", "__array__") and on_gpu(args[0]) and not kwargs.get("force"):
            raise TypeError("NumPy cannot read a tensor on the GPU.")

        gpu = runs_on_gpu(name, args, kwargs)
        if (device := kwargs.get("device")) is not None and torch.device(device).type != "meta":
            gpu, kwargs["device"] = is_gpu(device), HOST
            if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
                args = (move("to", args[0], device), *args[1:])
        if kwargs.get("generator") is not None and is_gpu(kwargs["generator"].device) != gpu:
            raise RuntimeError(f"{name} got a generator of another device.")

        with gpu_draws() if gpu and name in DRAWS else nullcontext():
            results = func(*args, **kwargs)
        if gpu:
            put_on_gpu(results)
        if gpu and name in ("lstm", "gru") and torch.backends.cudnn.enabled:
            is_training = args[6]
            if results[0].requires_grad and not is_training:
                results[0].register_hook(refuse_backward)
        return results


def group_by_device(
    lists, with_indices=False, group=torch.optim.Optimizer._group_tensors_by_device_and_dtype
):
    """The optimiser's grouping, which reads devices in C++ and so misses the marks."""
    groups = group(lists, with_indices)
    return {
        (tensors[0][0].device, dtype): (tensors, indices)
        for (_, dtype), (tensors, indices) in groups.items()
    }


vars(torch.cuda).update(
    is_available=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    _lazy_init=lambda: None,
    get_device_name=lambda device=None: "Pretend GPU",
    get_device_capability=lambda device=None: (7, 0),  # Too old for bfloat16
    is_bf16_supported=lambda *_, **__: True,  # By emulation
    mem_get_info=lambda device=None: (10**10, 10**10),
    manual_seed=global_generator.manual_seed,
    manual_seed_all=global_generator.manual_seed,
    get_rng_state=lambda device=None: global_generator.get_state(),
    set_rng_state=lambda state, device=None: global_generator.set_state(state),
    Stream=lambda device=None: Mock(),
    current_stream=lambda device=None: Mock(),
    stream=nullcontext,
    device=nullcontext,
    CUDAGraph=Graph,
    graph=capture,
    is_current_stream_capturing=lambda: Graph.capturing,
)
torch.Generator = Generator
torch.backends.cudnn.is_acceptable = lambda tensor: False
torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda optimiser: None
torch.optim.Optimizer._group_tensors_by_device_and_dtype = staticmethod(group_by_device)


@pytest.fixture(autouse=True)
def cuda_rules():
    with CudaRules():
        yield
