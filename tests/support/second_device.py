"""A stand-in accelerator on a CPU: torch's PrivateUse1 slot, with CPU tensors inside wrappers.

It raises where CUDA would for mixing devices. In `NOTES` it lists, by the project's file and line, what MPS refuses
and where the host would wait for a GPU. Importing it changes torch for good, so it needs a process of its own.
"""

import traceback
from contextlib import contextmanager
from pathlib import Path

import torch
from torch._decomp.decompositions import gru_impl, lstm_impl
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
ROOT = Path(__file__).resolve().parents[2]
NOTES = []  # (kind, place)
SHAPES = set()  # (operator, its tensors' shapes) of what has run on the stand-in


class Backend(_DummyBackendModule):
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: None)
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16])


_setup_privateuseone_for_python_backend("other", Backend())
DEVICE = torch.device("other:0")
torch.autograd.set_multithreading_enabled(False)
# In inference mode, torch cannot take a view of a wrapper.
torch.inference_mode = lambda mode=True: torch.no_grad() if mode else torch.enable_grad()


def note(kind):
    for frame, line in traceback.walk_stack(None):
        path = frame.f_code.co_filename
        if path.startswith(str(ROOT)) and path != __file__ and "site-packages" not in path:
            NOTES.append((kind, f"{Path(path).name}:{line}"))
            return


class Other(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = (inner.shape, inner.stride(), inner.storage_offset())
        self = cls._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=DEVICE)
        self.inner = inner
        return self

    def __repr__(self):
        return f"Other({self.inner})"

    def tolist(self):
        note("sync")
        return self.inner.tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert a device tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def __deepcopy__(self, memo):
        twin = Other(self.inner.clone())
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


# ---- Every operator ----

INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
SYNCS = {aten._local_scalar_dense.default, aten.nonzero.default, aten.masked_select.default, aten.equal.default}
TAKE_SCALARS = {aten.masked_fill_.Tensor, aten.masked_fill.Tensor, aten.fill_.Tensor}


def check_mixing(func, args, hosts):
    """CUDA takes indices from the host, and tensors with no axes where a number could stand."""
    if func in INDEXING and isinstance(args[0], Other):
        if any(x is not None and not isinstance(x, Other) for x in args[1]):
            note("upload")
        hosts = [x for x in args[2:3] if not isinstance(x, Other) and x.ndim]
    elif func in INDEXING and not any(isinstance(x, Other) for x in args[1]) and not args[2].ndim:
        hosts = []
    elif torch.Tag.pointwise in func.tags or func in TAKE_SCALARS or "_foreach" in str(func):
        hosts = [x for x in hosts if x.ndim or (func._schema.is_mutable and x is args[0])]
    if hosts:
        raise RuntimeError(f"Expected all tensors on one device, but {func} got a CPU one of {tuple(hosts[0].shape)}")


def check(func, args, hosts, reads_device, writes_device):
    if func is aten.copy_.default:
        if hosts:
            note("upload" if isinstance(args[0], Other) else "sync")
    elif func is aten._to_copy.default:
        if reads_device != writes_device:
            note("sync" if reads_device else "upload")
    elif reads_device and hosts:
        check_mixing(func, args, hosts)

    by_mask = func is aten.index.Tensor and any(isinstance(x, Other) and x.dtype == torch.bool for x in args[1])
    if func in SYNCS or by_mask:
        note("sync")
    if func is aten._adaptive_avg_pool2d.default:
        sides = zip(args[0].shape[-2:], args[1], strict=True)
        if any(max(pair) % min(pair) for pair in sides):
            note("mps: pooling by a fraction")


def run(func, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    hosts = [x for x in tensors if not isinstance(x, Other)]
    asked = kwargs.get("device")
    reads_device = len(hosts) < len(tensors)
    writes_device = reads_device if asked is None else torch.device(asked).type == "other"
    if not (reads_device or writes_device):
        return func(*args, **kwargs)
    if kwargs.get("generator") is not None and writes_device:
        raise RuntimeError(f"{func}: a CPU generator cannot fill a tensor of another device")
    check(func, args, hosts, reads_device, writes_device)
    SHAPES.add((str(func), *(tuple(x.shape) for x in tensors)))

    inner_args, inner_kwargs = tree_map(lambda x: x.inner if isinstance(x, Other) else x, (args, kwargs))
    if asked is not None:
        inner_kwargs["device"] = "cpu"
    out = func(*inner_args, **inner_kwargs)

    if func._schema.is_mutable and func._schema.returns and func._schema.returns[0].alias_info:
        target = kwargs.get("out", args[0])
        if isinstance(target, Other) and target.shape != target.inner.shape:
            return return_and_correct_aliasing(func, args, kwargs, Other(target.inner))
        return target
    if not writes_device:
        return out
    if any(isinstance(x, torch.Tensor) and x.dtype == torch.float64 for x in tree_leaves(out)):
        note("mps: float64")
    return tree_map(lambda x: Other(x) if isinstance(x, torch.Tensor) else x, out)


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


# ---- What does not reach the dispatcher as it would on a real device ----


def gru_cell(x, h, w_x, w_h, b_x=None, b_h=None):
    x_reset, x_update, x_new = linear(x, w_x, b_x).chunk(3, -1)
    h_reset, h_update, h_new = linear(h, w_h, b_h).chunk(3, -1)
    candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return torch.lerp(candidate, h, (x_update + h_update).sigmoid())


def lstm_cell(x, state, w_x, w_h, b_x=None, b_h=None):
    i, f, g, o = (linear(x, w_x, b_x) + linear(state[0], w_h, b_h)).chunk(4, -1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


# On any device but the CPU, torch calls fused recurrent kernels that have no CPU version.
RECURRENT = {torch.gru_cell: gru_cell, torch.lstm_cell: lstm_cell, torch.lstm: lstm_impl, torch.gru: gru_impl}


class Functions(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        on_device = bool(args) and isinstance(args[0], Other)
        if func in RECURRENT and on_device:
            return RECURRENT[func](*args, **kwargs)
        if func is torch.Tensor.new_tensor and on_device:
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(DEVICE)
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") is not None:
            device = kwargs.pop("device")
            return func(*args, **kwargs).to(device)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and on_device:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(x, dtype=None if x else torch.long) if isinstance(x, list) else x for x in index)
            value = [x if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=args[0].dtype) for x in args[2:]]
            return func(args[0], index, *value)
        return func(*args, **kwargs)


@contextmanager
def switched_on():
    with Factories(), Functions():
        yield


@contextmanager
def switched_off():
    """Inside `switched_on`, for tracing."""
    held = torch.overrides._pop_mode()
    try:
        with _disable_current_modes():
            yield
    finally:
        torch.overrides._push_mode(held)
