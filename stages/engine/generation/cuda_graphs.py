"""CUDA graphs: the kernels of a decoding step, recorded once and then launched with one call."""

from collections.abc import Callable

import torch
from torch import Tensor


def capture_cuda_graph(function: Callable[..., Tensor], *inputs: Tensor) -> Callable[..., Tensor]:
    """`function` for inputs of these shapes. It must be safe to run twice, and never wait for the device."""
    held = [tensor.clone() for tensor in inputs]
    # Libraries set themselves up in a first call, which cannot be recorded.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function(*held)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL has threads of its own
        output = function(*held)

    def replay(*fresh: Tensor) -> Tensor:
        for old, new in zip(held, fresh, strict=True):
            old.copy_(new)
        graph.replay()
        return output.clone()

    return replay
