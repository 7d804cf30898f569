"""Algorithms stated from their formulas, one tensor at a time, sharing no code with ours."""

import math
from types import SimpleNamespace

import torch


class Formula(torch.optim.Optimizer):
    def __init__(self, params, **options):
        assert options.keys() <= self.DEFAULTS.keys()
        super().__init__(params, self.DEFAULTS | options)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                state["step"] = state.get("step", 0) + 1
                self.update(p, p.grad, state, SimpleNamespace(**group))


def ratio(p, u, value, max_unorm):
    if p.norm() == 0 or u.norm() == 0:
        return 1
    return min(1, max_unorm * p.norm() / u.norm()) if max_unorm else value


class LAMB(Formula):
    DEFAULTS = dict(
        lr=1e-3,
        betas=(0.9, 0.999),
        eps=1e-6,
        weight_decay=0,
        bias_correction=True,
        amsgrad=False,
        adam_w_mode=True,
        max_unorm=None,
    )

    def update(self, p, g, state, o):
        (b1, b2), t = o.betas, state["step"]
        if not o.adam_w_mode:
            g = g + o.weight_decay * p
        m = state["exp_avg"] = b1 * state.get("exp_avg", 0) + (1 - b1) * g
        v = state["exp_avg_sq"] = b2 * state.get("exp_avg_sq", 0) + (1 - b2) * g**2
        if o.amsgrad:
            v = state["max_exp_avg_sq"] = torch.maximum(state.get("max_exp_avg_sq", v), v)
        if o.bias_correction:
            m, v = m / (1 - b1**t), v / (1 - b2**t)
        u, decay = m / (v.sqrt() + o.eps), o.weight_decay * p * o.adam_w_mode
        if not o.max_unorm:
            u, decay = u + decay, 0
        p -= o.lr * (ratio(p, u, p.norm() / u.norm(), o.max_unorm) * u + decay)


class LARS(Formula):
    DEFAULTS = dict(
        lr=1,
        momentum=0.9,
        dampening=0,
        weight_decay=0,
        nesterov=False,
        trust_coeff=1e-3,
        eps=1e-8,
        max_unorm=None,
    )

    def update(self, p, g, state, o):
        h = g + o.weight_decay * p
        if not o.max_unorm:
            trust = o.trust_coeff * p.norm() / (g.norm() + o.weight_decay * p.norm() + o.eps)
            h = h * ratio(p, g, trust, None)
        old = state.get("momentum_buffer")
        buffer = h if old is None else o.momentum * old + (1 - o.dampening) * h
        state["momentum_buffer"] = buffer
        u = h + o.momentum * buffer if o.nesterov else buffer
        p -= o.lr * ratio(p, u, 1, o.max_unorm) * u


class Muon(Formula):
    """The Newton-Schulz steps are a polynomial in the singular values, and are taken as one."""

    DEFAULTS = dict(
        lr=1e-3,
        weight_decay=0.1,
        momentum=0.95,
        nesterov=True,
        eps=1e-7,
        ns_steps=5,
        ns_coefficients=(3.4445, -4.7750, 2.0315),
        adjust_lr_fn=None,
        stacked=False,
        split=1,
        split_along="rows",
        precision="full",
    )

    def update(self, p, g, state, o):
        m = o.momentum * state.get("momentum_buffer", 0) + (1 - o.momentum) * g
        state["momentum_buffer"] = m
        u = o.momentum * m + (1 - o.momentum) * g if o.nesterov else m
        stack = u.reshape(-1, *u.shape[-2:]) if o.stacked else u.reshape(1, len(u), -1)
        dim = ["rows", "columns"].index(o.split_along)
        steps = [
            torch.cat([self.of(x, o) for x in whole.chunk(o.split, dim)], dim) for whole in stack
        ]
        p.copy_(p * (1 - o.lr * o.weight_decay) - o.lr * torch.stack(steps).view_as(p))

    def of(self, x, o):
        (a, b, c), (rows, columns) = o.ns_coefficients, x.shape
        left, s, right = torch.linalg.svd(x / max(x.norm(), o.eps), full_matrices=False)
        for _ in range(o.ns_steps):
            s = a * s + b * s**3 + c * s**5
        factor = {"match_rms_adamw": 0.2, "sqrt_max": 1}.get(o.adjust_lr_fn)
        factor = factor * max(x.shape) ** 0.5 if factor else max(1, rows / columns) ** 0.5
        return factor * (left * s) @ right


class SOAP(Formula):
    DEFAULTS = dict(
        lr=3e-3,
        betas=(0.95, 0.95),
        shampoo_beta=None,
        eps=1e-8,
        weight_decay=0.01,
        precondition_frequency=10,
        max_precond_dim=10000,
        merge_dims=False,
        precondition_1d=False,
        normalize_grads=False,
        correct_bias=True,
    )

    def update(self, p, g, state, o):
        (b1, b2), t, shape = o.betas, state["step"] - 1, list(p.shape)
        at = 0
        while o.merge_dims and at + 1 < len(shape):
            if shape[at] * shape[at + 1] <= o.max_precond_dim:
                shape[at : at + 2] = [shape[at] * shape[at + 1]]
            else:
                at += 1
        dims = [d for d, n in enumerate(shape) if n <= o.max_precond_dim]
        dims = dims if p.dim() > 1 or o.precondition_1d else []
        g = g.reshape(shape)

        def turn(x, back=False):
            for d in dims:
                q = state[f"basis_{d}"]
                x = torch.tensordot(x, q, ([d], [1 if back else 0])).movedim(-1, d)
            return x

        m, v = (state.get(key, 0 * p).reshape(shape) for key in ("exp_avg", "exp_avg_sq"))
        if t:
            m, v = b1 * m + (1 - b1) * turn(g), b2 * v + (1 - b2) * turn(g) ** 2
            u = turn(m / (v.sqrt() + o.eps), back=True).reshape(p.shape)
            if o.normalize_grads:
                u = u / (1e-30 + u.square().mean().sqrt())
            p -= o.lr * (math.sqrt(1 - b2**t) / (1 - b1**t) if o.correct_bias else 1) * u
            p *= 1 - o.lr * o.weight_decay
            m = turn(m, back=True)
        for d in dims:
            beta, flat = o.shampoo_beta or b2, g.movedim(d, 0).reshape(shape[d], -1)
            gram = state[f"gram_{d}"] = (
                beta * state.get(f"gram_{d}", 0) + (1 - beta) * flat @ flat.T
            )
            if not t:
                state[f"basis_{d}"] = torch.linalg.eigh(gram)[1].flip(1)
            elif t % o.precondition_frequency == 0:
                q = state[f"basis_{d}"]
                order = torch.diag(q.T @ gram @ q).argsort(descending=True)
                v, state[f"basis_{d}"] = (
                    v.index_select(d, order),
                    torch.linalg.qr(gram @ q[:, order])[0],
                )
        state["exp_avg"], state["exp_avg_sq"] = turn(m).reshape(p.shape), v.reshape(p.shape)
