"""Chooses where a model runs."""

import ctypes.util
import importlib.util
import logging
import os

from headway.backends.cuda.support import require_quantization
from headway.config.options import Options
from headway.core.errors import OptionError
from headway.loader.backend import INSTALL_CUDA, Backend
from headway.loader.cpu import CpuBackend

logger = logging.getLogger(__name__)


def choose_backend(options: Options) -> Backend:
    if options.device == "cuda":
        return _cuda_backend(options)
    if options.device == "auto" and _cuda_is_installed():
        try:
            return _cuda_backend(options)
        except OptionError as error:
            logger.warning("Running on the CPU, because of %s", error)
    return CpuBackend(options)


def _cuda_is_installed() -> bool:
    """Without importing torch, which takes seconds."""
    return bool(
        importlib.util.find_spec("triton")
        and not os.environ.get("TRITON_INTERPRET")
        and ctypes.util.find_library("cuda")
    )


def _cuda_backend(options: Options) -> Backend:
    require_quantization(options.quantization)
    try:
        from headway.loader.cuda import CudaBackend
    except ImportError as error:
        raise OptionError(f"--device cuda: {error}; {INSTALL_CUDA}") from error
    return CudaBackend(options)
