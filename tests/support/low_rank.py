"""galore-torch and apollo-torch, with their projectors' state under our keys."""

import torch

PROJECTION = {"rank": 128, "update_proj_gap": 200, "scale": 0.25, "proj_type": "std"}
RANDOM = {"scale": 1.0, "proj": "random", "scale_type": "channel"}


def entry_of(state, param):
    """A copy of one parameter's state."""
    entry = dict(state)
    if (projector := entry.pop("projector", None)) is None:
        return {key: value for key, value in entry.items() if key != "seed"}
    if hasattr(projector, "seed"):
        entry["seed"] = projector.seed % 2**32
    basis, low = projector.ortho_matrix, entry["exp_avg"]
    if isinstance(basis, list):
        return entry | dict(zip(("left_basis", "right_basis"), basis, strict=True))
    is_tall = param.shape[0] >= param.shape[1]
    is_right = {"std": is_tall, "reverse_std": not is_tall}.get(projector.proj_type)
    is_right = projector.proj_type == "right" if is_right is None else is_right
    assert low.shape[not is_right] == param.shape[not is_right]
    return entry | {"right_basis" if is_right else "left_basis": basis}


class Reference(torch.optim.Optimizer):
    def __init__(self, inner, correct_eps):
        self.inner, self.correct_eps, self.steps = inner, correct_eps, 0
        super().__init__(inner.param_groups, inner.defaults)

    def step(self):
        self.steps += 1
        for group in self.inner.param_groups if self.correct_eps else ():
            group["eps"] = self.defaults["eps"] * (1 - group["betas"][1] ** self.steps) ** 0.5
        self.inner.step()
        for param, state in self.inner.state.items():
            self.state[param] = entry_of(state, param)


def _one_group(make, params, options, keys):
    group = {"params": params} | {key: options.pop(key, it) for key, it in keys.items()}
    correct_eps = options.pop("correct_eps", False)
    return Reference(make([group], **options, no_deprecation_warning=True), correct_eps)


def adamw_hf(params, **options):
    from galore_torch import GaLoreAdamW

    return _one_group(GaLoreAdamW, params, options, {})


def galore(params, **options):
    from galore_torch import GaLoreAdamW

    return _one_group(GaLoreAdamW, params, options, PROJECTION)


def apollo(params, **options):
    from apollo_torch import APOLLOAdamW

    return _one_group(APOLLOAdamW, params, options, PROJECTION | RANDOM)
