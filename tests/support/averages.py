"""Weight averaging, stated in float64 and without any laziness."""

import torch


class MovingAverage:
    """Call `update` after every step. It follows timm's ModelEmaV3, given the step's number."""

    def __init__(
        self, params, decay=0.9999, warmup=False, warmup_power=2 / 3, start=0, interval=1, step=0
    ):
        self.params, self.decay, self.interval, self.step = list(params), decay, interval, step
        self.power, self.start = warmup_power if warmup else None, max(start, step)
        self.averages = self._weights()

    def _weights(self):
        return [
            p.detach().to(torch.promote_types(p.dtype, torch.float64), copy=True)
            for p in self.params
        ]

    def update(self):
        self.step += 1
        t = self.step - self.start - 1
        if t <= 0:
            self.averages = self._weights()
        elif self.step % self.interval == 0:
            d = self.decay if self.power is None else min(self.decay, 1 - (1 + t) ** -self.power)
            pairs = zip(self.averages, self._weights(), strict=True)
            self.averages = [d * old + (1 - d) * new for old, new in pairs]

    def check(self, optimizer, **tolerances):
        ours = list(optimizer.ema_weights().values())
        torch.testing.assert_close(ours, self.averages, check_dtype=False, **tolerances)


def with_average(optimizer, **options):
    """A torch optimizer with a moving average, which its `eval` and `train` swap in and out."""
    params = optimizer.param_groups[0]["params"]
    average, aside = MovingAverage(params, **options), []

    def put(values):
        for param, value in zip(params, values, strict=False):
            param.detach().copy_(value)

    def evaluate():
        aside[:] = [param.detach().clone() for param in params]
        put(average.averages)

    optimizer.register_step_post_hook(lambda *_: average.update())
    optimizer.eval, optimizer.train = evaluate, lambda: put(aside)
    return optimizer
