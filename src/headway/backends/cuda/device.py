"""The GPU, or the CPU standing in for it under Triton's interpreter. All that differs is here."""

from collections.abc import Callable
from typing import Any

import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from headway.backends.cuda.kernels.common import INTERPRETED

_FIRST_WITH_BF16 = (8, 0)


class Device:
    """As it stands, the interpreter: the same kernels on the same buffers, slowly, for tests."""

    place = torch.device("cpu")
    name = "Triton's interpreter"
    has_bf16 = True

    def free_memory(self) -> int:
        return int(psutil.virtual_memory().available)

    def release_unused(self) -> None:
        pass

    def staged(self, values: Tensor) -> Tensor:
        """In memory that the device can fetch without holding up the host."""
        return values

    def upload(self, values: Any, dtype: torch.dtype) -> Tensor:
        return self.staged(torch.as_tensor(values, dtype=dtype)).to(self.place, non_blocking=True)

    def download(self, values: Tensor) -> Callable[[], NDArray[Any]]:
        """Starts a copy. The result waits for that, and for no work that is queued later."""
        return values.clone().numpy

    def wait(self) -> None:
        pass

    def new_graph_memory(self) -> Any:
        return None

    def capture(self, work: Callable[[], Tensor], memory: Any) -> Callable[[], Tensor]:
        """A way to repeat the work, whose result lasts until a graph in that memory runs again."""
        return work


class Gpu(Device):
    place = torch.device("cuda")

    def __init__(self) -> None:
        self.name = torch.cuda.get_device_name()
        self.has_bf16 = torch.cuda.get_device_capability() >= _FIRST_WITH_BF16

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def release_unused(self) -> None:
        torch.cuda.empty_cache()

    def staged(self, values: Tensor) -> Tensor:
        return values.pin_memory()

    def download(self, values: Tensor) -> Callable[[], NDArray[Any]]:
        copy = values.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event()

        def read() -> NDArray[Any]:
            copied.synchronize()
            return copy.numpy()

        return read

    def wait(self) -> None:
        torch.cuda.synchronize()

    def new_graph_memory(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], Tensor], memory: Any) -> Callable[[], Tensor]:
        work()  # Kernels compile on first use, which a capture does not allow.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def find_device() -> Device | None:
    if INTERPRETED:
        return Device()
    return Gpu() if torch.cuda.is_available() else None
