"""CUDA graphs: an update's thousands of kernels are captured once, and then launched by one call."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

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

    def __call__(self, *inputs: Any) -> Any:
        shapes = tree_map(lambda x: (x.shape, x.dtype), inputs)
        states = [(id(each.state), len(each.state)) for each in self.optimizers]  # loading or clearing one moves it
        conditions = (shapes, states, self.branch())
        if conditions != self.conditions:
            self.conditions = conditions
            self.graph = None
            self.calls = 0

        self.calls += 1
        with torch.cuda.device(self.device):
            if self.calls <= WARM_UP:
                return self.warm_up(inputs)
            if self.graph is None:
                self.graph = self.capture(inputs)
            return self.replay(self.graph, inputs)

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def warm_up(self, inputs: Any) -> Any:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            outputs = self.function(*inputs)
        torch.cuda.current_stream().wait_stream(self.stream)
        return outputs

    def capture(self, inputs: Any) -> torch.cuda.CUDAGraph:
        """This only records: no weight changes, and no random number is drawn."""
        graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False):  # or the generator's state could not be written outside that mode
            self.inputs = tree_map(Tensor.clone, inputs)
            self.rates = [torch.zeros((), device=self.device) for _ in self.groups()]
            with self.rates_on_device(), torch.cuda.graph(graph, stream=self.stream):
                self.outputs = self.function(*self.inputs)
        return graph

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

    def replay(self, graph: torch.cuda.CUDAGraph, inputs: Any) -> Any:
        tree_map(Tensor.copy_, self.inputs, inputs)
        for group, rate in zip(self.groups(), self.rates, strict=True):
            rate.fill_(group["lr"])
        graph.replay()
        return tree_map(Tensor.clone, self.outputs)  # the next replay overwrites them
