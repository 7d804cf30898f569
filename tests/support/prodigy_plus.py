"""The authors' ProdigyPlusScheduleFree, with its state under our names, and able to use float64."""

from contextlib import nullcontext

import prodigyplus
import torch
from torch.overrides import TorchFunctionMode


class _InFloat64(TorchFunctionMode):
    """Their code converts everything to float32."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        wider = {"dtype": torch.float64} if (kwargs or {}).get("dtype") == torch.float32 else {}
        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*args, **(kwargs or {}) | wider)


class Reference:
    def __init__(self, params, **options):
        first = params[0]["params"][0] if isinstance(params[0], dict) else params[0]
        self._precision = _InFloat64 if first.dtype == torch.float64 else nullcontext
        with self._precision():
            self.inner = prodigyplus.ProdigyPlusScheduleFree(params, **options)
        self._seen = {}

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self):
        with self._precision():
            self.inner.step()
        for param, entry in self.inner.state.items():  # They free `s` and `p0` once `d` is fixed.
            self._seen.setdefault(param, {}).update(entry)

    @property
    def state(self):
        """Their `row` is the mean along the longer dimension, and ours along the later one."""
        state = {param: dict(entry) for param, entry in self._seen.items()}
        for entry in state.values():
            longer, shorter = entry.pop("exp_avg_sq_metadata", (0, 0))
            if longer < shorter:
                row, column = entry["exp_avg_sq_col"], entry["exp_avg_sq_row"]
                entry.update(exp_avg_sq_row=row, exp_avg_sq_col=column)
        return state
