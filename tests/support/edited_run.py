"""An optimizer in guarded memory, and the training loop that the random edits interrupt."""

import math
from contextlib import nullcontext

import torch

import downslope as ds
from downslope.algorithms.options import PLACES, TRANSFORMS, WIDTHS
from downslope.algorithms.registry import ALGORITHMS
from downslope.config.groups import label, members
from downslope.gradients.stand_in import contents_of
from downslope.testing.variants import fullest

from support.fuzzing import with_features
from support.guards import Guards
from support.helpers import params_of, through_a_file

_SMALL_SCALE = {
    "precondition_frequency": 2,
    "max_precond_dim": 40,
    "d0": 0.01,
    "rank": 2,
    "update_proj_gap": 3,
}


def drawn(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def norm(tensor):
    return float(tensor.detach().to_dense().double().norm())


def assign(param, grad):
    """Make it the parameter's gradient, though an edit has left it with another shape or dtype."""
    param.grad = None
    if grad is not None and grad.is_sparse:
        param.grad = grad if grad.shape == param.shape else None
    elif grad is not None:
        param.grad = torch.empty_like(param, dtype=param.grad_dtype)
        param.grad.data = grad


def contents(optimizer):
    """Weights, state and groups, without asking the optimizer, which may refuse."""
    found = {}
    for at, position, param in members(optimizer.param_groups):
        entry = {"weights": param.detach(), **optimizer.state.get(param, {})}
        found |= {(label(optimizer.param_groups, at, position), k): x for k, x in entry.items()}
    for at, group in enumerate(optimizer.param_groups):
        numbers = {k: x for k, x in group.items() if isinstance(x, int | float)}
        found |= {(at, k): x for k, x in numbers.items() if k not in TRANSFORMS}
    return found


class Given(torch.autograd.Function):
    """A loss with the gradients that it is told to have."""

    @staticmethod
    def forward(ctx, grads, *params):
        ctx.grads = grads
        return torch.zeros(())

    @staticmethod
    def backward(ctx, scale):
        return None, *(it if scale == 1 else it * scale for it in ctx.grads)


class Run:
    """Between steps, `.grad` holds what each micro-batch of the next step is to bring."""

    def __init__(self, group, recipe, option_schedules):
        self._option_schedules = option_schedules
        self.guards, self.recipe, self.groups = Guards(), {"type": "sgd", **recipe}, [group]
        self.optimizer = ds.build([self._group(*group)], self.recipe)
        self.saved = None
        self.sums = []
        """Each parameter's gradient, as the last step found it. None where it was released."""

    def _group(self, name, shapes, dtype, bits, transforms):
        if name in ("soap", "kl_shampoo", "galore") and dtype == torch.float64:
            dtype = torch.float32  # Bases amplify the last bit, in which float64 sums differ.
        if name == "kl_shampoo":  # It refuses a matrix with no side to precondition.
            shapes = [(5, 5) if it == (1, 256) else it for it in shapes]
        values = (drawn(shape, at).to(dtype) for at, shape in enumerate(shapes))
        group = {k: x for k, x in _SMALL_SCALE.items() if k in ALGORITHMS[name].options.offered()}
        group |= fullest(name) | {"state_bits": bits, "min_quantized_size": 0}
        group = with_features(group, transforms, self._option_schedules)
        return group | {"params": [self.guards.copy(it).requires_grad_() for it in values]}

    def add_group(self, group):
        self.optimizer.add_param_group(self._group(*group))
        self.groups.append(group)

    def group(self, at):
        return self.optimizer.param_groups[at % len(self.optimizer.param_groups)]

    def param(self, at):
        params = params_of(self.optimizer)
        return params[at % len(params)]

    def entry(self, at, which):
        entry = self.optimizer.state.get(self.param(at), {})
        keys = sorted(key for key, value in entry.items() if isinstance(value, torch.Tensor))
        return entry, keys[which % len(keys)] if keys else None

    def give_gradients(self, seed, dropped=(), layout="plain", wide=False):
        for at, param in enumerate(params_of(self.optimizer)):
            param.grad, param.grad_dtype = None, None
            if at not in dropped:
                grad = drawn(param.shape, seed + at).to(torch.float32 if wide else param.dtype)
                param.grad = self.guards.copy(grad, layout if at % 2 else "plain")
                self.guards.retire(param.grad)

    def backward(self, passes):
        """The gradients that autograd could have given come through so many backward passes."""
        grads = {param: param.grad for param in params_of(self.optimizer)}
        sent = {p: g for p, g in grads.items() if g is not None and g.shape == p.shape}
        sent = {p: g for p, g in sent.items() if passes and p.grad_dtype in (None, g.dtype)}
        if not any(map(torch.numel, sent)):  # `keep` could take it for a request to allocate.
            sent = {}
        self.sums = list(grads.values())
        self.optimizer.zero_grad()
        for param in grads.keys() - sent.keys():
            assign(param, grads[param])
        for left in reversed(range(passes if sent else 0)):
            with self.optimizer.accumulating() if left else nullcontext():
                copies = [it.clone() if it.is_sparse else it for it in sent.values()]
                self.optimizer.backward(Given.apply(copies, *sent))
        for param, grad in sent.items():
            if (held := contents_of(param)) and held.is_sum and (size := norm(grad)) < math.inf:
                assert norm(held.read() - passes * grad) <= 0.1 * passes * size

    def take_sums(self, other):
        """Take the gradients that another run's step has found, in place of backward passes."""
        for param, grad in zip(params_of(self.optimizer), other.sums, strict=True):
            param.grad_dtype = None
            assign(param, grad)

    def end_step(self):
        sums = ((param.grad, contents_of(param)) for param in params_of(self.optimizer))
        self.sums = [grad if it is None else it.read() if it.is_sum else None for grad, it in sums]
        self.optimizer.step()

    def step(self, passes, like=None):
        grads = {param: param.grad for param in params_of(self.optimizer)}
        try:
            self.take_sums(like) if like else self.backward(passes)
            self.end_step()
        finally:
            for param, grad in grads.items():
                assign(param, grad)

    def loop(self, seed, resting, scaled, set_to_none):
        """Four steps as a program takes them. The second has an overflow if they are `scaled`."""
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, enabled=scaled)
        self.optimizer.zero_grad()
        for step in range(4):
            params = params_of(self.optimizer)
            params = [p for at, p in enumerate(params) if not (step and at in resting)] or params
            grads = [drawn(param.shape, seed + step).to(param.dtype) for param in params]
            if scaled and step == 1:
                grads[0].fill_(math.inf)
            self.optimizer.backward(scaler.scale(Given.apply(grads, *params)))
            scaler.step(self.optimizer)
            scaler.update()
            self.optimizer.zero_grad(set_to_none)
        self.optimizer.zero_grad()
        self.give_gradients(seed)

    def align_state(self):
        """As a load does. The last bits of a matrix product depend on its addresses."""
        for entry in self.optimizer.state.values():
            for key, value in entry.items():
                if torch.is_tensor(value) and value.data_ptr() % 64:
                    entry[key] = value.clone()

    def restart(self, changes):
        """Go on from a file, in an optimizer that is built as this one was."""
        old, self.recipe = self.optimizer, self.recipe | changes
        checkpoint = through_a_file(old.state_dict())
        new = ds.build([self._group(*self.groups[0])], self.recipe)
        for group in self.groups[1:]:
            new.add_param_group(self._group(*group))
        for group, was in zip(new.param_groups, old.param_groups, strict=True):
            group["params"] = [param.detach().requires_grad_() for param in was["params"]]
            for key in (*WIDTHS, *PLACES, "type"):  # A checkpoint does not bring these.
                group[key] = was[key]
            for key in set(TRANSFORMS) - was.keys():
                group.pop(key, None)
        new.load_state_dict(checkpoint, options="checkpoint")
        self.optimizer = new
        for entry in old.state.values():
            for value in filter(torch.is_tensor, entry.values()):
                self.guards.retire(value)
