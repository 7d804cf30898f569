"""Relatives of Adam whose own libraries do not run in float64, or are not installed."""

import math

import torch

from support.formulas import Formula


class AdEMAMix(Formula):
    DEFAULTS = dict(
        lr=1e-3,
        betas=(0.9, 0.999, 0.9999),
        alpha=5,
        t_alpha=None,
        t_beta3=None,
        eps=1e-8,
        weight_decay=0.01,
    )

    def update(self, p, g, state, o):
        (b1, b2, b3), t = o.betas, state["step"]
        alpha = min(o.alpha, t * o.alpha / o.t_alpha) if o.t_alpha else o.alpha
        if o.t_beta3:
            first, last, share = math.log(b1), math.log(b3), t / o.t_beta3
            b3 = min(b3, math.exp(first * last / ((1 - share) * last + share * first)))
        m = state["exp_avg"] = b1 * state.get("exp_avg", 0) + (1 - b1) * g
        v = state["exp_avg_sq"] = b2 * state.get("exp_avg_sq", 0) + (1 - b2) * g**2
        slow = state["exp_avg_slow"] = b3 * state.get("exp_avg_slow", 0) + (1 - b3) * g
        u = (m / (1 - b1**t) + alpha * slow) / ((v / (1 - b2**t)).sqrt() + o.eps)
        p -= o.lr * (u + o.weight_decay * p)


class ADOPT(Formula):
    DEFAULTS = dict(
        lr=1e-3, betas=(0.9, 0.9999), eps=1e-6, clip_exp=0.333, weight_decay=0, decoupled=False
    )

    def update(self, p, g, state, o):
        (b1, b2), updates = o.betas, state["step"] - 1
        if not o.decoupled:
            g = g + o.weight_decay * p
        if not updates:
            state.update(exp_avg=torch.zeros_like(p), exp_avg_sq=g**2)
            return
        limit = math.inf if o.clip_exp is None else updates**o.clip_exp
        normalized = (g / state["exp_avg_sq"].sqrt().clamp(min=o.eps)).clamp(-limit, limit)
        m = state["exp_avg"] = b1 * state["exp_avg"] + (1 - b1) * normalized
        state["exp_avg_sq"] = b2 * state["exp_avg_sq"] + (1 - b2) * g**2
        p -= o.lr * (m + o.weight_decay * p * o.decoupled)
