"""The example of the release's docs/extending.md. It must keep working as it is."""

import torch

import downslope as ds
from downslope import rules
from downslope.rules import Beta, NonNegative, Pass, Slot, average, sqrt


class AdEMAMixOptions(rules.Options):
    lr: NonNegative = 1e-3
    """The learning rate."""
    betas: tuple[Beta, Beta, Beta] = (0.9, 0.999, 0.9999)
    """Decay of the fast momentum, of the second moment and of the slow momentum."""
    alpha: NonNegative = 5.0
    """The weight of the slow momentum."""
    alpha_warmup: rules.Count = 0
    """Raise `alpha` linearly over this many steps."""
    eps: NonNegative = 1e-8
    """Added to the denominator."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay."""


def update(x, k):
    x.exp_avg = average(x.exp_avg, x.g, k.betas[0])
    x.exp_avg_sq = average(x.exp_avg_sq, x.g**2, k.betas[1])
    x.exp_avg_slow = average(x.exp_avg_slow, x.g, k.betas[2])
    mean = x.exp_avg * k.unbias1 + x.exp_avg_slow * k.mix
    u = mean / (sqrt(x.exp_avg_sq * k.unbias2) + k.eps)
    x.p = x.p - (u + x.p * k.weight_decay) * k.lr


@ds.register_optimizer
class AdEMAMix(rules.Algorithm[AdEMAMixOptions]):
    """AdamW with a second, slow momentum."""

    name = "ademamix"
    options = AdEMAMixOptions

    def slots(self, o, shape):
        return {"exp_avg": Slot(), "exp_avg_slow": Slot(), "exp_avg_sq": Slot("positive")}

    def stages(self, o, step):
        mix = o.alpha * min(1, step.t / max(1, o.alpha_warmup))
        unbias1, unbias2 = (1 / (1 - beta**step.t) for beta in o.betas[:2])
        return [Pass(update, mix=mix, unbias1=unbias1, unbias2=unbias2)]


model = torch.nn.Linear(8, 2)
optimizer = ds.build(model, {"type": "ademamix", "alpha": 8, "clip": {"global_norm": 1.0}})
model(torch.randn(4, 8)).square().mean().backward()
optimizer.step()
