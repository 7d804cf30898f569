"""Algorithms stated from their formulas, one tensor at a time, sharing no code with ours."""

import math
from functools import reduce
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


POLAR_EXPRESS = [
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
]
"""For five steps, as nanochat has them."""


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
        cut = torch.chunk if isinstance(o.split, int) else torch.split
        parts = [[self.of(x, o) for x in cut(whole, o.split, dim)] for whole in stack]
        steps = [torch.cat(row, dim) for row in self.scaled(parts, state, o)]
        p.copy_(p * (1 - o.lr * o.weight_decay) - o.lr * torch.stack(steps).view_as(p))

    def of(self, x, o):
        least, triples = getattr(o, "ns_eps", o.eps), o.ns_coefficients
        triples = POLAR_EXPRESS if triples == "polar_express" else triples
        left, s, right = torch.linalg.svd(x / max(x.norm(), least), full_matrices=False)
        for a, b, c in torch.tensor(triples, dtype=x.dtype).expand(o.ns_steps, 3):
            s = a * s + b * s**3 + c * s**5
        return (left * s) @ right

    def factor(self, x, o):
        factor = {"match_rms_adamw": 0.2, "sqrt_max": 1}.get(o.adjust_lr_fn)
        return factor * max(x.shape) ** 0.5 if factor else max(1, x.shape[0] / x.shape[1]) ** 0.5

    def scaled(self, parts, state, o):
        return [[self.factor(x, o) * x for x in row] for row in parts]


class NorMuon(Muon):
    DEFAULTS = Muon.DEFAULTS | dict(
        lr=0.02,
        weight_decay=0,
        beta2=0.95,
        eps=1e-10,
        ns_eps=1e-7,
        update_scale="preserve_norm",
        neurons="rows",
    )

    def scaled(self, parts, state, o):
        old, new, start = state.get("second_momentum_buffer"), [], 0
        for row in parts:
            for at, x in enumerate(row):
                is_wide = x.shape[0] < x.shape[1]
                turned = o.neurons == "columns" or (o.neurons == "long_side" and is_wide)
                y = x.T if turned else x
                v = 0 if old is None else old[start : start + len(y)]
                new.append(o.beta2 * v + (1 - o.beta2) * (y**2).mean(1, keepdim=True))
                y, start = y / (new[-1].sqrt() + o.eps), start + len(y)
                is_rms = o.update_scale == "match_rms"
                norm = 0.2 * x.numel() ** 0.5 if is_rms else x.norm() * self.factor(x, o)
                row[at] = (y.T if turned else y) * norm / (y.norm() + o.eps)
        state["second_momentum_buffer"] = torch.cat(new)
        return parts


class KLShampoo(Formula):
    """With whole inverses, and Kronecker products of them."""

    DEFAULTS = dict(
        lr=3e-3,
        betas=(0.9, 0.95),
        shampoo_beta=None,
        eps=1e-8,
        weight_decay=0.01,
        precondition_frequency=2,
        max_precond_dim=2048,
        merge_dims=True,
        init_factor=0.1,
        resolution=0,  # Of the dtype that is imitated.
    )

    def update(self, p, g, state, o):
        t, shape = state["step"], list(p.shape)
        while o.merge_dims and len(shape) > 2 and shape[-2] * shape[-1] <= o.max_precond_dim:
            shape[-2:] = [shape[-2] * shape[-1]]
        eyes = [torch.eye(n, dtype=p.dtype) for n in shape]
        dims = [d for d, n in enumerate(shape) if n <= o.max_precond_dim]
        if t == 1:
            state["exp_avg"] = torch.zeros_like(p)
            for d in dims:
                state[f"gram_{d}"], state[f"basis_{d}"] = o.init_factor * eyes[d], eyes[d]
            return

        def values(d):
            return torch.diag(state[f"basis_{d}"].T @ state[f"gram_{d}"] @ state[f"basis_{d}"])

        def power(d, exponent):
            q = state.get(f"basis_{d}")
            return eyes[d] if q is None else q * values(d).clamp(min=o.eps) ** exponent @ q.T

        m = state["exp_avg"] = o.betas[0] * state["exp_avg"] + (1 - o.betas[0]) * g
        u = reduce(torch.kron, [power(d, -0.5) for d in range(len(shape))]) @ m.flatten()
        p.copy_(p * (1 - o.lr * o.weight_decay) - o.lr * u.view_as(p))
        inverses = [power(d, -1) / (n if d in dims else 1) for d, n in enumerate(shape)]
        beta = o.shampoo_beta or o.betas[1]
        for d in dims:
            flat = g.reshape(shape).movedim(d, 0).reshape(shape[d], -1)
            new = flat @ reduce(torch.kron, inverses[:d] + inverses[d + 1 :]) @ flat.T
            gram = state[f"gram_{d}"] = state[f"gram_{d}"].lerp(new, (1 - beta) / (1 - beta**t))
            if t % o.precondition_frequency == 0:
                q = state[f"basis_{d}"][:, values(d).argsort(descending=True)]
                shifted = gram + max(o.eps, 64 * len(q) * o.resolution) * values(d).max() * eyes[d]
                state[f"basis_{d}"] = torch.linalg.qr(shifted @ q)[0]
        peak = math.prod(state[f"gram_{d}"].abs().max() for d in dims) ** (1 / len(dims))
        for d in dims:
            state[f"gram_{d}"] *= peak / state[f"gram_{d}"].abs().max()
            state[f"eigenvalues_{d}"] = values(d)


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
