"""CUDA graphs: an update's thousands of kernels are captured once, and then launched by one call."""

import copy
import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from .flags import RunArgs

Function = TypeVar("Function", bound=Callable[..., Any])
WARM_UP = 2  # ordinary calls before a capture, in which torch picks its kernels


def cuda_graph(
    function: Function,
    args: RunArgs,
    device: torch.device | str,
    optimizers: Iterable[Optimizer] = (),
    branch: Callable[[], Any] = lambda: None,
) -> Function:
    """On CUDA, `function` replayed as a graph; elsewhere, or with --no-cuda-graph, `function` itself.

    It takes and returns tensors, alone or in dicts and tuples, and may step these fused `optimizers`. A replay runs
    none of its Python, so whatever its path depends on, beside its inputs' shapes, must be returned by `branch`.
    """
    device = torch.device(device)
    if device.type != "cuda" or not args.cuda_graph:
        return function
    return cast(Function, Graphed(function, device, list(optimizers), branch))


class Graphed:
    def __init__(
        self, function: Callable[..., Any], device: torch.device, optimizers: list[Optimizer], branch: Callable[[], Any]
    ) -> None:
        self.function = function
        self.device = device
        self.optimizers = optimizers
        self.branch = branch
        self.stream = torch.cuda.Stream(device)  # a capture needs its own, and the warm-up must have used the same
        self.graph: torch.cuda.CUDAGraph | None = None
        self.conditions: Any = None
        self.calls = 0  # under those conditions

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        """A graph works on the memory that it was captured with, so a copy of an agent has the plain function."""
        return copy.deepcopy(self.function, memo)

    @torch.inference_mode(False)  # a tensor or generator that was set up in that mode could not be written outside it
    def __call__(self, *inputs: Any) -> Any:
        shapes = tree_map_only(Tensor, lambda x: (x.shape, x.dtype), inputs)
        states = [(id(each.state), len(each.state)) for each in self.optimizers]  # loading or clearing one moves it
        conditions = (shapes, states, self.branch())
        if conditions != self.conditions:
            self.conditions = conditions
            self.inputs = tree_map_only(Tensor, torch.empty_like, inputs)
            self.graph = None
            self.calls = 0

        for kept, given in zip(tree_leaves(self.inputs), tree_leaves(inputs), strict=True):
            if isinstance(given, Tensor):
                kept.copy_(given)

        self.calls += 1
        with torch.cuda.device(self.device):
            if self.calls <= WARM_UP:
                self.warm_up()
            else:
                self.replay()
        return tree_map_only(Tensor, Tensor.clone, self.outputs)  # the next replay overwrites them

    def warm_up(self) -> None:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.outputs = self.function(*self.inputs)
        torch.cuda.current_stream().wait_stream(self.stream)

    def replay(self) -> None:
        if self.graph is None:
            self.graph = self.capture()
        for group, rate in zip(self.groups(), self.rates, strict=True):
            rate.fill_(group["lr"])
        self.graph.replay()

    def capture(self) -> torch.cuda.CUDAGraph:
        """This only records: no weight changes, and no random number is drawn."""
        gc.collect()  # or an earlier agent's graph might be freed meanwhile, which CUDA forbids
        graph = torch.cuda.CUDAGraph()
        self.rates = [torch.zeros((), device=self.device) for _ in self.groups()]
        with self.rates_on_device(), torch.cuda.graph(graph, stream=self.stream):
            self.outputs = self.function(*self.inputs)
        return graph

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @contextmanager
    def rates_on_device(self) -> Iterator[None]:
        """So a script may anneal a learning rate between replays. Checkpoints never see this."""
        before = [{"lr": group["lr"], "capturable": group["capturable"]} for group in self.groups()]
        for group, rate in zip(self.groups(), self.rates, strict=True):
            group.update(lr=rate, capturable=True)
        try:
            yield
        finally:
            for group, values in zip(self.groups(), before, strict=True):
                group.update(values)
