"""Chooses the back end for a device, and builds kernels on it."""

import warnings
from functools import lru_cache
from typing import Literal

import torch

from downslope.errors import ConfigError
from downslope.kernels.graph import Program
from downslope.kernels.launch import Kernel
from downslope.kernels.torch_backend import TorchKernel

BackendName = Literal["auto", "numba", "triton", "torch"]


def check_backend(choice: BackendName, device: torch.device) -> None:
    """Refuse a back end that cannot serve the device."""
    if choice == "triton":
        raise ConfigError.at("backend", "this version has no Triton kernels; use 'auto' or 'torch'")
    if choice == "numba" and device.type not in ("cpu", "meta"):
        message = f"'numba' runs on the CPU only, but a parameter is on {device}; use 'auto'"
        raise ConfigError.at("backend", message)


class Backends:
    """One optimizer's choice of back end."""

    def __init__(self, choice: BackendName) -> None:
        self.choice = choice
        self._fallen: set[str] = set()

    def name(self, device: torch.device) -> str:
        """The back end that serves a device."""
        fused = device.type in ("cpu", "meta") and "cpu" not in self._fallen
        return "numba" if fused and self.choice != "torch" else "torch"

    def kernel(self, program: Program, device: torch.device) -> Kernel:
        """The program, compiled and ready to launch."""
        check_backend(self.choice, device)
        if self.name(device) == "numba":
            try:
                return _numba_kernel(program)
            except Exception as error:
                reason = f"the Numba kernel did not build ({type(error).__name__}: {error})"
                if self.choice == "numba":
                    raise ConfigError.at("backend", f"{reason}; use 'auto' or 'torch'") from error
                self._fall_back(device, reason)
        elif self.choice == "auto":
            self._fall_back(device, f"there are no fused kernels for {device.type}")
        return _torch_kernel(program, device)

    def _fall_back(self, device: torch.device, reason: str) -> None:
        if device.type not in self._fallen:
            warnings.warn(
                f"downslope is using its slower torch back end, because {reason}. "
                "Pass backend='torch' to choose it without this warning.",
                stacklevel=2,
            )
            self._fallen.add(device.type)


@lru_cache(1024)
def _numba_kernel(program: Program) -> Kernel:
    from downslope.kernels.cpu.kernel import NumbaKernel

    return NumbaKernel(program)


_torch_kernel = lru_cache(1024)(TorchKernel)
