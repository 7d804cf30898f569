"""Chooses the back end for a device, and builds kernels on it."""

import warnings
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Literal

import torch

from downslope.backends.launch import Kernel
from downslope.backends.torch_backend import TorchKernel
from downslope.errors import ConfigError
from downslope.ir.graph import Program

BackendName = Literal["auto", "cpu", "triton", "torch", "numba"]
_ALIASES = {"numba": "cpu"}


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def _why_unusable(backend: str, device: torch.device) -> str | None:
    """Why a back end cannot serve a device. ROCm's devices are called cuda too."""
    if backend == "cpu" and device.type not in ("cpu", "meta"):
        return f"'cpu' runs on the CPU only, but a parameter is on {device}"
    if backend != "triton":
        return None
    if device.type not in ("cuda", "cpu", "meta"):
        return f"there are no fused kernels for {device.type}"
    if not _has_triton():
        return "Triton is not installed (pip install triton)"
    from downslope.backends.triton.functions import is_interpreted

    if device.type == "cpu" and not is_interpreted():
        return "'triton' takes CPU parameters only with TRITON_INTERPRET=1 in the environment"
    if device.type == "cuda" and is_interpreted():
        return "TRITON_INTERPRET=1 is set, and the interpreter cannot reach a GPU's memory"
    return None


def _is_out_of_memory(error: Exception) -> bool:
    """Only torch's allocator has a type for it. Drivers say so in a RuntimeError."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return any(words in str(error).lower() for words in ("out of memory", "can't allocate memory"))


def check_backend(choice: BackendName, device: torch.device) -> None:
    """Refuse a back end that cannot serve the device."""
    if reason := _why_unusable(_ALIASES.get(choice, choice), device):
        raise ConfigError.at("backend", f"{reason}; use 'auto' or 'torch'")


class Backends:
    """One optimizer's choice of back end."""

    def __init__(self, choice: BackendName) -> None:
        self.choice = choice
        self._demoted: set[torch.device] = set()
        self._warned = False

    def _wanted(self, device: torch.device) -> str:
        fused = "cpu" if device.type in ("cpu", "meta") else "triton"
        return fused if self.choice == "auto" else _ALIASES.get(self.choice, self.choice)

    def name(self, device: torch.device) -> str:
        """The back end that serves a device."""
        wanted = self._wanted(device)
        return "torch" if device in self._demoted or _why_unusable(wanted, device) else wanted

    def kernel(self, program: Program, device: torch.device) -> Kernel:
        """The program, compiled and ready to launch."""
        wanted = self._wanted(device)
        if wanted == "torch" or device in self._demoted:
            return _torch_kernel(program, device)
        try:
            reason = _why_unusable(wanted, device)
            if reason is None:
                return _cpu_kernel(program) if wanted == "cpu" else _triton_kernel(program, device)
        except Exception as error:
            if isinstance(error, ConfigError) or _is_out_of_memory(error):
                raise  # The kernel is not at fault, and the next step tries it again.
            name = "CPU" if wanted == "cpu" else "Triton"
            reason = f"the {name} kernel failed ({type(error).__name__}: {error})"
        if self.choice != "auto":
            raise ConfigError.at("backend", f"{reason}; use 'auto' or 'torch'")
        fallback = _torch_kernel(program, device)
        if not self._warned:
            warnings.warn(
                f"downslope is using its slower torch back end, because {reason}. "
                "Pass backend='torch' to choose it without this warning.",
                stacklevel=2,
            )
        self._warned = True
        self._demoted.add(device)
        return fallback


@lru_cache(1024)
def _cpu_kernel(program: Program) -> Kernel:
    from downslope.backends.cpu.kernel import CpuKernel

    return CpuKernel(program)


@lru_cache(1024)
def _triton_kernel(program: Program, device: torch.device) -> Kernel:
    from downslope.backends import self_check
    from downslope.backends.triton.kernel import TritonKernel

    kernel = TritonKernel(program, device)
    self_check.check(kernel, program, device)
    return kernel


_torch_kernel = lru_cache(1024)(TorchKernel)
