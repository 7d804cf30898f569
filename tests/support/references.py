"""An independent implementation of each algorithm, made from the same options as ours."""

import came_pytorch
import lion_pytorch
import optimi
import prodigyopt
import schedulefree
import torch

from support import adam_formulas, formulas, low_rank, prodigy_plus


def _prodigy(params, warmup_steps=0, **options):
    optimizer = prodigyopt.Prodigy(params, **options)
    rate = optimizer.param_groups[0]["lr"]

    def ramp(*_):
        group = optimizer.param_groups[0]
        group["lr"] = rate * min(1, (group["k"] + 1) / max(1, warmup_steps))

    optimizer.register_step_pre_hook(ramp)
    return optimizer


def _adafactor(params, **options):
    from transformers.optimization import Adafactor

    return Adafactor(params, **options)


def _came(params, lr=2e-4, **options):
    return came_pytorch.CAME(params, lr, **options)


def _stable_adamw(params, lr=1e-3, **options):
    return optimi.StableAdamW(params, lr, triton=False, **options)


def _schedule_free(kind):
    def make(params, **options):
        optimizer = kind(params, **options)
        optimizer.train()
        return optimizer

    return make


REFERENCES = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "lion": lion_pytorch.Lion,
    "prodigy": _prodigy,
    "prodigy_schedule_free": prodigy_plus.Reference,
    "adadelta": torch.optim.Adadelta,
    "adagrad": torch.optim.Adagrad,
    "adamax": torch.optim.Adamax,
    "nadam": torch.optim.NAdam,
    "radam": torch.optim.RAdam,
    "rmsprop": torch.optim.RMSprop,
    "adafactor": _adafactor,
    "ademamix": adam_formulas.AdEMAMix,
    "adopt": adam_formulas.ADOPT,
    "came": _came,
    "stable_adamw": _stable_adamw,
    "schedule_free_adamw": _schedule_free(schedulefree.AdamWScheduleFree),
    "schedule_free_radam": _schedule_free(schedulefree.RAdamScheduleFree),
    "schedule_free_sgd": _schedule_free(schedulefree.SGDScheduleFree),
    "lamb": formulas.LAMB,
    "lars": formulas.LARS,
    "kl_shampoo": formulas.KLShampoo,
    "muon": formulas.Muon,
    "normuon": formulas.NorMuon,
    "soap": formulas.SOAP,
    "adamw_hf": low_rank.adamw_hf,
    "galore": low_rank.galore,
    "apollo": low_rank.apollo,
}


def reference(params, recipe):
    options = dict(recipe)
    make = REFERENCES[options.pop("type")]
    if make.__module__.startswith("torch.optim") or not options.pop("maximize", False):
        return make(params, **options)
    optimizer = make(params, **options)

    def negate(*_):
        for param in params:
            param.grad.neg_()

    optimizer.register_step_pre_hook(negate)
    return optimizer
