"""Random steps and edits, made alike to a fused optimizer and to a plain twin.

The twin is on the torch back end, and forgets its bindings before each step, so nothing in it can
be stale. It keeps its gradients, has no monitor, and is neither restarted nor only looked at.
"""

import copy
import math
import pickle
import re
from collections import OrderedDict, UserDict, defaultdict
from contextlib import nullcontext, suppress

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)

import downslope as ds
from downslope.config.groups import label, members
from downslope.gradients import buckets
from downslope.testing.storage import DTYPES, ROUNDINGS

from support.edited_run import Run, contents, drawn, norm
from support.fuzzing import OPTION_SCHEDULES, TRANSFORMS
from support.helpers import KERNEL_TYPES, assert_equal, params_of, through_a_file

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
one_of = st.sampled_from
INDEX, SEED = st.integers(0, 11), st.integers(0, 999)
SOME = st.sets(st.integers(0, 2), max_size=2)
LAYOUT = one_of(["plain", "shifted", "reversed", "spaced"])
SHAPES = [(3, 33), (2, 300), (17, 5), (4, 2, 3, 6), (1, 256), (0, 40), (), (1,), (47,), (2, 33_000)]
TRANSFORM = one_of([(key, it) for key, values in TRANSFORMS.items() for it in values])
GROUP = st.tuples(
    one_of(KERNEL_TYPES),
    st.lists(one_of(SHAPES), min_size=1, max_size=3),
    one_of(DTYPES),
    one_of([32, 16, 8, 4]),
    st.fixed_dictionaries({}, optional={key: one_of(it[:2]) for key, it in TRANSFORMS.items()}),
)
CHECKS = [
    *({"clip": it, "nonfinite": "skip"} for it in ({}, 3.0, {"percentile": 50})),
    {"clip": {"tensor_norm": 2.0, "value": 0.5}, "nonfinite": "raise"},
    {"clip": {"tensor_norm": 2.0}, "nonfinite": "propagate"},
    {},
]
SCHEDULES = [{}, {"schedule": "cosine"}, {"schedule": {"type": "linear", "warmup": 2}}]
MODES = [
    *((mode, "keep") for mode in ("keep", "release", "offload", "compress")),
    ("compress", "compress"),
]
OPTIONS = {
    "lr": [0.0, 0.01, -1.0],
    "weight_decay": [0.0, 0.1],
    "betas": [(0.5, 0.6), (0.0, 0.9)],
    "momentum": [0.0, 0.5],
    "amsgrad": [False, True],
    "maximize": [False, True],
    "slice_p": [1, 3],
    "rank": [1, 3],
    "state_bits": [32, 16, 8, 4],
    "min_quantized_size": [0, 200],
    "rounding": ROUNDINGS,
    "paged": [False, True],
    "type": ["lion"],
}
MAPPINGS = {
    "dict": dict,
    "reversed": lambda old: dict(reversed(list(old.items()))),
    "ordered": OrderedDict,
    "default": lambda old: defaultdict(dict, old),
    "user": UserDict,
}
LATE_EDITS = {
    "rate": lambda run, at: run.group(at).update(lr_scale=0.5),
    "maximize": lambda run, at: run.group(at).update(maximize=not run.group(at)["maximize"]),
    "width": lambda run, at: run.group(at).update(state_bits=32),
    "transform": lambda run, at: run.group(at).update(cautious=True),
    "reorder": lambda run, at: run.group(at)["params"].reverse(),
    "group": lambda run, at: run.add_group(("lion", [(47,)], torch.float32, 32, {})),
    "weights": lambda run, at: run.param(at).detach().mul_(0.5),
    "move": lambda run, at: setattr(run.param(at), "data", run.guards.copy(run.param(at))),
    "drop": lambda run, at: setattr(run.param(at), "grad", None),
    "replace": lambda run, at: setattr(run.param(at), "grad", torch.ones_like(run.param(at))),
    "scale": lambda run, at: run.param(at).grad.mul_(0.5),
    "clear": lambda run, at: run.optimizer.zero_grad(),
    "zero": lambda run, at: run.optimizer.zero_grad(set_to_none=False),
    "evaluate": lambda run, at: (run.optimizer.eval(), run.optimizer.train()),
    "reload": lambda run, at: run.optimizer.load_state_dict(run.optimizer.state_dict()),
    "reset": lambda run, at: run.optimizer.reset_state(),
    "forget": lambda run, at: run.optimizer.state.pop(run.param(at)),
}
REFUSALS = ds.StepError, ds.ConfigError, ds.CheckpointError


def is_same(a, b):
    """Far quicker than `assert_close`."""
    if torch.is_tensor(a) and torch.is_tensor(b):
        return a.dtype == b.dtype and torch.equal(a, b)
    return type(a) is type(b) and a == b


def assert_alike(ours, theirs, tolerance=0.0):
    """To the bit, but for a `tolerance` in float64, whose sums the back ends round differently."""
    assert ours.keys() == theirs.keys(), ours.keys() ^ theirs.keys()
    for key, value in ours.items():
        if is_same(value, theirs[key]):
            continue
        rtol = tolerance * (getattr(value, "dtype", torch.float64) == torch.float64)
        tolerances = {"rtol": rtol, "atol": rtol / 1000, "equal_nan": True}
        torch.testing.assert_close(value, theirs[key], **tolerances, msg=f"{key}: {{}}".format)
        if rtol and torch.is_tensor(value):
            theirs[key].copy_(value)  # Or the differences would add up over a long run.


def named_params(optimizer):
    groups = optimizer.param_groups
    return {label(groups, at, position): it for at, position, it in members(groups)}


class RandomEdits(RuleBasedStateMachine):
    """Each rule that edits ends with a step, and so do many between them."""

    @initialize(
        group=GROUP,
        checks=one_of(CHECKS),
        schedule=one_of(SCHEDULES),
        scheduled=st.sets(one_of(sorted(OPTION_SCHEDULES)), max_size=2).map(sorted),
        modes=one_of(MODES),
        monitor=one_of([None, 1, 2]),
    )
    def build(self, group, checks, schedule, scheduled, modes, monitor):
        shared = checks | {"total_steps": 99} | (schedule if group[0] != "adafactor" else {})
        options = {key: OPTION_SCHEDULES[key] for key in scheduled}
        self.ours = Run(
            group, shared | {"backend": "cpu", "gradients": modes[0], "monitor": monitor}, options
        )
        self.twin = Run(group, shared | {"backend": "torch", "gradients": modes[1]}, options)
        self.runs, self.modes, self.passes = (self.ours, self.twin), modes, 1
        self.plain_steps(0)

    def attempt(self, run, action):
        """The refusal, if any. It must change nothing, unless `release` says that it has."""
        before = {
            k: x.clone() if torch.is_tensor(x) else x for k, x in contents(run.optimizer).items()
        }
        refusal = None
        try:
            with run.guards if run is self.ours else nullcontext():
                action(run)
        except REFUSALS as error:
            refusal = str(error)
            if run.optimizer._engine.partially_updated and run.recipe["gradients"] == "release":
                with pytest.raises(ds.StepError, match="load a checkpoint"):
                    run.optimizer.step()
            else:
                assert_alike(contents(run.optimizer), before)
        run.guards.check()
        return refusal

    def both(self, action, twins_action=None):
        """Do it in both runs, which must agree."""
        ours, twins = (
            self.attempt(self.ours, action),
            self.attempt(self.twin, twins_action or action),
        )
        # Backward meets the parameters in another order, and so may meet another fault first.
        assert ours == twins or (self.modes[0] != "keep" and ours and twins), (ours, twins)
        if self.ours.optimizer._engine.partially_updated:
            self.start_over()
        assert_alike(*(contents(run.optimizer) for run in self.runs), 1e-9)
        return ours

    def start_over(self):
        """From the twin's weights, after `release` has updated ours in vain."""
        for param, twin in zip(*(params_of(it.optimizer) for it in self.runs), strict=True):
            param.detach().copy_(twin.detach())
        for run in self.runs:
            run.optimizer.reset_state()

    def take_step(self):
        self.twin.optimizer._engine._guards = None
        ours, decoded = self.ours.optimizer, self.modes == ("compress", "keep")
        before = {name: it.detach().clone() for name, it in named_params(ours).items()}
        averages = self.averages()
        refusal = self.both(
            lambda run: run.step(self.passes),
            (lambda run: run.step(self.passes, like=self.ours)) if decoded else None,
        )
        if not refusal:
            info, twins = (run.optimizer.last_step for run in self.runs)
            assert info.skipped == twins.skipped
            if ours.recipe.clip.percentile is None:  # A repeated norm ties with its percentile.
                assert info.clipped == twins.clipped
            if not info.skipped:
                self.check_stats(before)
                self.check_averages(averages)
        return refusal

    def averages(self):
        """Of the weights under the plainest `ema`, once that has begun."""
        optimizer, groups = self.twin.optimizer, self.twin.optimizer.param_groups
        names = [
            label(groups, at, position)
            for at, position, param in members(groups)
            if groups[at].get("ema") and groups[at]["ema"].get("decay") == 0.5
            if groups[at].get("ema_step")
        ]
        with suppress(*REFUSALS):
            found = optimizer.ema_weights() if names else {}
            return {name: found[name] for name in names}
        return {}

    def check_averages(self, before):
        params, after = named_params(self.twin.optimizer), self.averages()
        for name in before.keys() & after.keys():
            weight = params[name].detach()  # The average takes it before it is rounded.
            slack = 2 * torch.finfo(weight.dtype).eps * (norm(weight) + norm(before[name])) + 1e-7
            if slack < math.inf:
                assert norm(after[name] - (before[name] + weight) / 2) <= slack, name

    def check_stats(self, before):
        if self.ours.recipe["monitor"] != 1:
            return
        params = named_params(self.ours.optimizer)
        grads = {
            name: it for name, it in zip(params, self.twin.sums, strict=True) if it is not None
        }
        if not any(map(torch.numel, grads.values())):  # At a rate of 0, that only allocates.
            return
        stats = self.ours.optimizer.stats()
        assert stats.keys() == grads.keys()
        for name, grad in grads.items():
            weight, norms = params[name].detach(), stats[name]
            size, error = norm(weight), 2 * torch.finfo(weight.dtype).eps + 1e-6
            if size + norm(grad) + norm(before[name]) < 1e15:
                assert norms.grad_norm == pytest.approx(norm(grad), rel=error)
                assert norms.weight_norm == pytest.approx(size, rel=error, abs=1e-7)
                moved, slack = (
                    norm(weight.double() - before[name]),
                    error * (size + norm(before[name])),
                )
                assert norms.update_norm == pytest.approx(moved, abs=slack + 1e-7)

    def edit(self, action):
        """After a refusal, mend what is mendable, so that the run goes on."""
        for run in self.runs:
            action(run)
        if refusal := self.take_step():
            self.both(self._mend)
        return refusal

    @staticmethod
    def _mend(run):
        for group in run.optimizer.param_groups:
            group["lr"] = group["lr"] and abs(group.get("schedule_lr", group["lr"]))
        run.optimizer.zero_grad()
        run.optimizer.reset_state()

    def takes_a_whole_step(self, seed):
        refusal = self.edit(lambda run: run.give_gradients(seed))
        return not (refusal or self.ours.optimizer.last_step.skipped)

    @rule(
        seed=SEED,
        count=st.integers(1, 3),
        dropped=SOME,
        layout=LAYOUT,
        wide=st.booleans(),
        passes=one_of([0, 1, 1, 3]),
    )
    def steps(self, seed, count, dropped, layout, wide, passes):
        """Later steps have as many backward passes. With none, the gradients are assigned."""
        self.passes = passes
        for at in range(count):
            self.edit(lambda run: run.give_gradients(seed + at, dropped, layout, wide))  # noqa: B023

    @rule(seed=SEED)
    def plain_steps(self, seed):
        self.steps(seed, 3, set(), "plain", False, self.passes)

    @rule(at=INDEX, kind=one_of(["none", "infinite", "expanded", "short", "sparse"]))
    def odd_gradient(self, at, kind):
        def action(run):
            param = run.param(at)
            grad = torch.full((), math.inf if kind == "infinite" else 0.5, dtype=param.dtype)
            param.grad_dtype = None
            param.grad = None if kind == "none" else run.guards.copy(grad).expand(param.shape)
            if kind == "short":
                param.grad.data = run.guards.copy(torch.ones(1, 1, 1, dtype=param.dtype))
            elif kind == "sparse" and param.ndim:
                rows = drawn(param.shape, at).to(param.dtype)
                rows[::2] = 0
                param.grad = rows.to_sparse(1)

        self.edit(action)

    @rule(at=INDEX, kind=one_of(sorted(LATE_EDITS)), passes=one_of([1, 1, 2]))
    def edit_between_backward_and_step(self, at, kind, passes):
        """It has the effect that it has on kept gradients, unless `release` refuses it."""
        if not self.takes_a_whole_step(at):
            return
        for run in self.runs:
            run.backward(passes)
        try:
            for run in self.runs:
                LATE_EDITS[kind](run, at)
            self.ours.end_step()
        except REFUSALS:
            if self.modes[0] != "release":
                raise
            self.start_over()
        else:
            if self.modes == ("compress", "keep"):
                self.twin.take_sums(self.ours)
            self.both(lambda run: None, Run.end_step)
        for run in self.runs:
            run.give_gradients(at)

    @rule(seed=SEED, resting=SOME, scaled=st.booleans(), frees=st.booleans())
    def usual_loop(self, seed, resting, scaled, frees):
        params = params_of(self.ours.optimizer)
        if self.modes == ("compress", "keep") or not all(map(torch.numel, params)):
            return
        scaled &= all(param.dtype == torch.float32 for param in params)
        if self.takes_a_whole_step(seed):
            assert not self.both(lambda run: run.loop(seed, resting, scaled, frees))

    @rule(group=GROUP)
    def add_group(self, group):
        self.both(lambda run: run.add_group(group))

    def set_option(self, at, key, value):
        groups = [run.group(at) for run in self.runs]
        old = [group.get(key) for group in groups]
        for group in groups:
            group[key] = copy.deepcopy(value)
        if self.take_step():
            for group, was in zip(groups, old, strict=True):
                group[key] = False if was is None and key in TRANSFORMS else was

    @rule(at=INDEX, key=one_of(sorted(OPTIONS)), which=INDEX)
    def change_option(self, at, key, which):
        if key in self.ours.group(at):
            self.set_option(at, key, OPTIONS[key][which % len(OPTIONS[key])])

    @rule(at=INDEX, transform=TRANSFORM)
    def set_transform(self, at, transform):
        self.set_option(at, *transform)

    @rule(at=INDEX)
    def delete_transforms(self, at):
        self.edit(lambda run: [run.group(at).pop(key, None) for key in TRANSFORMS])

    @rule(at=INDEX, layout=LAYOUT, dtype=one_of([None, None, *DTYPES[:3]]), in_place=st.booleans())
    def move_weight(self, at, layout, dtype, in_place):
        def action(run):
            param = run.param(at)
            run.guards.retire(param)
            new = run.guards.copy(param.to(dtype or param.dtype), layout)
            if in_place and new.dtype == param.dtype:
                with torch.no_grad():
                    param.set_(new)
            else:
                param.data = new

        self.edit(action)

    @rule(at=INDEX)
    def resize_weight(self, at):
        def action(run):
            run.guards.retire(param := run.param(at))
            param.data = run.guards.copy(drawn((6, 70), 0).to(param.dtype))

        self.edit(action)

    @rule(at=INDEX, which=INDEX, layout=LAYOUT, kind=one_of(["key", "data", "double", "cut"]))
    def move_state(self, at, which, layout, kind):
        def action(run):
            entry, key = run.entry(at, which)
            if key:
                run.guards.retire(old := entry[key])
                changed = {"double": old.double(), "cut": old.flatten()[1:]}.get(kind, old)
                new = run.guards.copy(changed, layout)
                entry[key], old.data = (old, new) if kind in ("data", "cut") else (new, old.data)

        self.edit(action)

    @rule(at=INDEX, which=INDEX, kind=one_of(["zero", "delete", "clear", "count", "slot"]))
    def edit_state(self, at, which, kind):
        def action(run):
            entry, key = run.entry(at, which)
            if key and kind == "slot":
                values = drawn(run.param(at).shape, which).abs()
                with suppress(*REFUSALS):
                    slot = re.sub("_(codes|levels|ratios|steps)$", "", key)
                    run.optimizer.write_slot(run.param(at), slot, values)
            elif key and kind == "count" and "step" in entry:
                entry["step"].fill_(which)
            elif key and kind == "zero":
                entry[key].zero_()
            elif key:
                entry.pop(key) if kind == "delete" else entry.clear()

        self.edit(action)

    @rule(at=INDEX, kind=one_of(sorted(MAPPINGS)), whole=st.booleans())
    def replace_mapping(self, at, kind, whole):
        """Only ours gets it, so the type of a mapping must make no difference."""
        optimizer, param = self.ours.optimizer, self.ours.param(at)
        if whole:
            optimizer.state = MAPPINGS[kind](optimizer.state)
        elif param in optimizer.state:
            optimizer.state[param] = MAPPINGS[kind](optimizer.state[param])
        self.edit(lambda run: None)

    @rule(at=INDEX, value=one_of([7, 0.5, "tensor"]), seed=SEED)
    def add_foreign_key(self, at, value, seed):
        """As wrappers do, before the first step too."""
        value = drawn((3,), seed) if value == "tensor" else value

        def action(run):
            run.optimizer.state.setdefault(run.param(at), {})["foreign"] = copy.deepcopy(value)
            run.optimizer.state["wrapper"] = {"count": copy.deepcopy(value)}

        if not self.edit(action):
            state = self.ours.optimizer.state
            assert_equal(
                [state[self.ours.param(at)]["foreign"], state["wrapper"]["count"]], [value] * 2
            )

    @rule(at=INDEX)
    def reorder(self, at):
        self.edit(lambda run: run.group(at)["params"].reverse())

    @rule(at=INDEX)
    def replace_parameter(self, at):
        def action(run):
            params = run.group(at)["params"]
            run.guards.retire(old := params[-1])
            params[-1] = run.guards.copy(old).requires_grad_()
            run.optimizer.state.pop(old, None)
            run.give_gradients(at)

        self.edit(action)

    @rule(pickled=st.booleans())
    def replace_by_a_copy(self, pickled):
        def action(run):
            old = run.optimizer
            old.zero_grad()  # torch cannot copy a gradient of another dtype.
            run.optimizer = pickle.loads(pickle.dumps(old)) if pickled else copy.deepcopy(old)
            for value in contents(old).values():
                if isinstance(value, torch.Tensor):
                    run.guards.retire(value)

        for run in self.runs:
            action(run)
        self.plain_steps(0)

    @rule(bits=one_of([None, None, 4, 8, 32]))
    def save(self, bits):
        def action(run):
            run.saved = through_a_file(run.optimizer.state_dict(state_bits=bits))

        self.both(action)

    @rule(convert=st.booleans(), strict=st.booleans())
    def load(self, convert, strict):
        self.both(lambda it: it.optimizer.load_state_dict(it.saved, convert=convert, strict=strict))
        self.both(lambda run: run.optimizer.train())
        self.edit(lambda run: None)

    @rule(
        seed=SEED,
        dropped=SOME,
        evaluating=st.booleans(),
        mode=one_of(["keep", "release", "offload"]),
    )
    def restart(self, seed, dropped, evaluating, mode):
        """A checkpoint of a run that can step must load, and in any mode that is exact."""
        if not self.takes_a_whole_step(seed) or self.edit(lambda it: it.give_gradients(0, dropped)):
            return
        if self.modes[0] != "compress":
            self.modes = mode, "keep"

        def action(run):
            run.optimizer.eval() if evaluating else None
            run.restart({"gradients": self.modes[0]})
            run.optimizer.train()

        self.both(action, Run.align_state)
        self.plain_steps(seed)

    @rule(seed=SEED)
    def look(self, seed):
        """Evaluating and reporting leave no trace."""

        def action(run):
            with run.optimizer.eval_weights():
                assert str(run.optimizer.explain())
                run.optimizer.state_dict(state_bits=8)

        if self.takes_a_whole_step(seed):
            self.both(action, lambda run: None)

    @rule(inside=one_of([None, "step", "save", "copy", "switch"]))
    def evaluate(self, inside):
        averages = self.averages()
        if not self.both(lambda run: run.optimizer.eval()):
            params = named_params(self.ours.optimizer)
            for name, average in averages.items():
                assert_equal(params[name].detach(), average.to(params[name].dtype))
        if inside == "step":
            self.take_step()
        elif inside == "save":
            self.save(None)
        elif inside == "copy":
            self.replace_by_a_copy(True)
        elif inside == "switch":
            self.delete_transforms(0)
        self.both(lambda run: run.optimizer.train())


@pytest.mark.parametrize("runs", [16, pytest.param(500, marks=pytest.mark.full)])
def test_no_sequence_of_edits_gives_a_wrong_update_or_a_stray_write(runs, monkeypatch):
    monkeypatch.setattr(buckets, "bucket_elements", lambda total: 200)
    limits = settings(
        max_examples=runs,
        stateful_step_count=15,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate] if runs < 100 else list(Phase),  # Shrinking takes minutes.
    )
    run_state_machine_as_test(RandomEdits, settings=limits)
