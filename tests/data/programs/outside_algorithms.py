"""Algorithms written against the release's `downslope.rules`. They must keep working as they are.

Between them they use all of that interface. They are made up, and not meant to train well.
"""

import math
from typing import ClassVar

import downslope as ds
from downslope import rules
from downslope.rules import Array, Call, Joint, Pass, Slot


class OutsideOptions(rules.Options):
    lr: rules.NonNegative = 0.05
    """The learning rate."""
    beta: rules.Beta = 0.8
    """Decay of the averages."""
    bounds: tuple[rules.Positive, rules.Positive] = (0.1, 2.0)
    """The least and the most of something."""
    signed: bool = False
    """Step along the sign."""
    weight_decay: rules.NonNegative = 0.0
    """Decay, which each rule applies in its own way, and nothing else may."""
    warmup: rules.Count = 0
    """Raise the rate linearly over this many steps."""


def measure(x: rules.Elements, k: rules.Coefficients) -> None:
    x.mean = x.g if k.first else rules.average(old=x.mean, new=x.g, beta=k.beta)
    x.peak = rules.maximum(a=x.peak * k.beta, b=abs(x.g))
    x.total("squares", rules.wide(x=x.mean) ** 2)
    x.total(name="size", value=abs(x.p))


def normalise(x, k):
    length = rules.minimum(a=rules.maximum(rules.sqrt(x=k.squares), k.bounds[0]), b=k.bounds[1])
    u: rules.Value = rules.sign(x=x.mean) if k.signed else x.mean / (x.peak + x.resolution * 0)
    u = rules.where(condition=rules.equal(a=x.g, b=0), a=0.0, b=u)
    x.p = x.p - u * (k.rate * k.boost / length)
    x.p = x.p * (1 - k.weight_decay / (1 + k.size))  # It reads what it has just assigned.


@ds.register_optimizer
class Normalised(rules.Algorithm[OutsideOptions]):
    """Sums over a tensor, a number per parameter, a rate of its own and another spelling."""

    name = "normalised"
    options = OutsideOptions
    elementwise = False
    aliases: ClassVar = {"smoothing": "beta"}
    scalars: ClassVar = {"boost": 2.0}

    def slots(self, o: OutsideOptions, shape: rules.Shape) -> rules.Slots:
        return {"mean": Slot(), "peak": Slot(holds="positive", initial=0.5)}

    def rate(self, o, t, group):
        return super().rate(o=o, t=t, group=group) * min(1, t / max(1, o.warmup))

    def stages(self, o: OutsideOptions, step: rules.Step) -> list[rules.Stage]:
        boost = step.scalars["boost"] = 1 + (step.scalars["boost"] - 1) * o.beta
        rate = self.rate(o, step.t, step.group)
        return [Pass(measure, first=step.is_new("mean")), Pass(normalise, rate=rate, boost=boost)]


def take_gradient(x, k):
    x.work = x.g + x.p * k.weight_decay


def scale_rows(step):
    work, beta = step.scratch("work"), step.options.beta
    rows = step.read("rows") * beta + work.square().mean(-1) * (1 - beta)
    step.write(slot="rows", stacked=rows)
    work /= (rows / (1 - beta**step.t)).sqrt().unsqueeze(-1)
    step.values["largest"] = work.abs().amax((1, 2))


def move(x, k):
    x.p = x.p - x.work * (k.lr * k.width / k.largest)


@ds.register_optimizer
class RowScaled(rules.Algorithm[OutsideOptions]):
    """Torch code on scratch buffers and arrays, for matrices only."""

    name = "row_scaled"
    options = OutsideOptions
    elementwise = False
    scratch = ("work",)
    fallback = "sgd"

    def objection(self, o, shape):
        return None if len(shape) == 2 else "row_scaled takes matrices only"

    def slots(self, o, shape):
        return {"rows": Array(shape=shape[:1])}

    def stages(self, o, step):
        scale = Call(function=scale_rows, gives=("largest",))
        return [Pass(take_gradient), scale, Pass(move, width=math.sqrt(step.shape[1]))]


def add_squares(x, k):
    x.total("squares", x.g * x.g)


def share_norm(steps):
    norm = math.sqrt(sum(float(step.values["squares"].sum()) for step in steps))
    for step in steps:
        step.values["norm"] = step.group["last_norm"] = norm


def average_path(x, k):
    x.z = x.z - x.g * (k.lr / k.norm)
    x.p = rules.average(x.p, x.z, k.keep)


def to_evaluation(x, k):
    x.p = x.p + (x.z - x.p) * k.beta


def to_training(x, k):
    x.p = (x.p - x.z * k.beta) / (1 - k.beta)


@ds.register_optimizer
class Pooled(rules.Algorithm[OutsideOptions]):
    """A sum over all groups, values kept per group, and weights for evaluation."""

    name = "pooled"
    options = OutsideOptions
    joint = True
    uses_step_count = False
    modes = (to_evaluation, to_training)

    def slots(self, o, shape):
        return {"z": Slot("weights")}

    def running(self, o):
        return {"calls": 0, "last_norm": 0.0, "train_mode": True}

    def advance(self, groups):
        for o, group in groups:
            group["calls"] += 1
            group["keep"] = o.beta * group["calls"] / (group["calls"] + 1)

    def stages(self, o, step):
        average = Pass(average_path, keep=step.group["keep"])
        return [Pass(add_squares), Joint(function=share_norm), average]


def accumulate(x, k):
    x.seen = x.seen + abs(x.g)
    x.p = x.p - x.g * k.lr / x.seen - x.p * k.weight_decay


@ds.register_optimizer
class Counting(rules.Algorithm[OutsideOptions]):
    """Sparse gradients, by rows or made dense."""

    name = "counting"
    options = OutsideOptions

    def slots(self, o, shape):
        return {"seen": Slot("positive", 1.0)}

    def stages(self, o, step):
        return [Pass(accumulate)]

    def sparse(self, o):
        return "dense" if o.weight_decay else "rows"
