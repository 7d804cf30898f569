"""Random steps and edits, made alike to a fused optimizer and to one on the torch back end.

The second one also forgets its bindings before each step, so nothing in it can be stale. Where the
first releases its gradients, the second keeps them.
"""

import copy
import math
import pickle
import re
import warnings
from contextlib import suppress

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
from downslope.testing.storage import DTYPES, ROUNDINGS
from downslope.testing.variants import fullest

from support.guards import Guards
from support.helpers import KERNEL_TYPES, assert_equal, params_of, through_a_file

one_of = st.sampled_from
INDEX, SEED = st.integers(0, 11), st.integers(0, 999)
LAYOUT = one_of(["plain", "shifted", "reversed", "spaced"])
MATRICES = [(3, 33), (2, 300), (17, 5), (4, 2, 3, 6), (1, 256), (0, 40)]
GROUP = st.tuples(
    one_of(KERNEL_TYPES),
    st.lists(one_of([*MATRICES, (), (1,), (47,), (2, 33_000)]), min_size=1, max_size=3),
    one_of(DTYPES),
    one_of([32, 16, 8, 4]),
)
pytestmark = pytest.mark.filterwarnings("ignore:.*(saves no memory for|has no hidden matrix)")
CLIPS = [{}, {"global_norm": 3.0}, {"tensor_norm": 2.0, "value": 0.5}, {"percentile": 50}]
MODES = one_of([("keep", "keep"), ("release", "keep"), ("compress", "compress")])
OPTIONS = {
    "lr": [0.0, 0.01, -1.0],
    "weight_decay": [0.0, 0.1],
    "betas": [(0.5, 0.6), (0.0, 0.9)],
    "momentum": [0.0, 0.5],
    "amsgrad": [False, True],
    "maximize": [False, True],
    "slice_p": [1, 3],
    "state_bits": [32, 16, 8, 4],
    "min_quantized_size": [0, 200],
    "rounding": ROUNDINGS,
    "paged": [False, True],
    "type": ["lion"],
}
REFUSALS = ds.StepError, ds.ConfigError, ds.CheckpointError


def drawn(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assign(param, grad):
    """Make it the parameter's gradient, though an edit has left it with another shape or dtype."""
    if grad is not None:
        param.grad = torch.empty_like(param, dtype=param.grad_dtype)
        param.grad.data = grad


def contents(optimizer):
    """Weights, state and groups, without asking the optimizer, which may refuse."""
    found = {}
    for at, position, param in members(optimizer.param_groups):
        entry = {"weights": param.detach(), **optimizer.state.get(param, {})}
        found |= {(label(optimizer.param_groups, at, position), k): x for k, x in entry.items()}
    for at, group in enumerate(optimizer.param_groups):
        found |= {(at, k): x for k, x in group.items() if isinstance(x, int | float)}
    return found


class Given(torch.autograd.Function):
    """A loss with the gradients that it is told to have."""

    @staticmethod
    def forward(ctx, grads, *params):
        ctx.grads = grads
        return torch.zeros(())

    @staticmethod
    def backward(ctx, _):
        return None, *ctx.grads


class World:
    def __init__(self, group, settings):
        self.guards = Guards()
        self.optimizer = ds.build([self.group(*group)], {"type": "sgd", **settings})
        self.saved = None

    def group(self, name, shapes, dtype, bits):
        shapes = [it if it in MATRICES or name not in ("muon", "soap") else (5, 5) for it in shapes]
        # SOAP's bases amplify the last bit, in which the back ends' float64 sums differ.
        dtype = torch.float32 if (name, dtype) == ("soap", torch.float64) else dtype
        values = (drawn(shape, at).to(dtype) for at, shape in enumerate(shapes))
        params = [self.guards.copy(it).requires_grad_() for it in values]
        extra = {
            "soap": {"precondition_frequency": 2, "max_precond_dim": 40},
            "prodigy": {"d0": 0.01},
        }
        storage = {"state_bits": bits, "min_quantized_size": 0}
        return fullest(name) | extra.get(name, {}) | storage | {"params": params}

    def param(self, at):
        params = params_of(self.optimizer)
        return params[at % len(params)]

    def entry(self, at, which):
        entry = self.optimizer.state.get(self.param(at), {})
        return entry, sorted(entry)[which % len(entry)] if entry else None

    def step(self, seed, dropped=(), layout="plain", wide=False):
        for at, param in enumerate(params_of(self.optimizer)):
            param.grad, param.grad_dtype = None, None
            if at not in dropped:
                grad = drawn(param.shape, seed + at).to(torch.float32 if wide else param.dtype)
                param.grad = self.guards.copy(grad, layout if at % 2 else "plain")
                self.guards.retire(param.grad)

    def backward_and_step(self):
        """The gradients that autograd could have given come through it."""
        grads = {param: param.grad for param in params_of(self.optimizer)}
        sent = {p: g for p, g in grads.items() if g is not None and g.shape == p.shape}
        sent = {p: g for p, g in sent.items() if p.grad_dtype in (None, g.dtype)}
        self.optimizer.zero_grad()
        try:
            for param in grads.keys() - sent.keys():
                assign(param, grads[param])
            if sent:
                self.optimizer.backward(Given.apply(list(sent.values()), *sent))
            self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
            for param, grad in grads.items():
                assign(param, grad)


class RandomEdits(RuleBasedStateMachine):
    """Each rule that edits ends with a step, and so do many between them."""

    @initialize(group=GROUP, clip=one_of(CLIPS), schedule=one_of([None, "cosine"]), modes=MODES)
    def build(self, group, clip, schedule, modes):
        shared = {"clip": clip, "nonfinite": "skip"}
        if schedule and group[0] != "adafactor":
            shared |= {"schedule": schedule, "total_steps": 99}
        self.mode = modes[0]
        self.worlds = [
            World(group, shared | {"backend": backend, "gradients": mode})
            for backend, mode in zip(("cpu", "torch"), modes, strict=True)
        ]
        self.steps(0, 3, set(), "plain", False)

    def both(self, action):
        """Do it in both worlds, which must agree. A refusal must change nothing."""
        refusals = []
        for world in self.worlds:
            before = copy.deepcopy(contents(world.optimizer))
            try:
                with world.guards, warnings.catch_warnings(action="ignore"):
                    action(world)
                refusals.append(None)
            except REFUSALS as error:
                refusals.append(str(error))
                assert_equal(contents(world.optimizer), before)
            world.guards.check()
        # Backward meets the parameters in another order, and so may meet another fault first.
        assert refusals[0] == refusals[1] or (self.mode == "release" and all(refusals))
        ours, theirs = (contents(world.optimizer) for world in self.worlds)
        assert ours.keys() == theirs.keys()
        for key, value in ours.items():
            last_bits = getattr(value, "dtype", torch.float64) == torch.float64
            tolerances = {"rtol": 1e-9 * last_bits, "atol": 1e-12 * last_bits, "equal_nan": True}
            torch.testing.assert_close(value, theirs[key], **tolerances, msg=f"{key}: {{}}".format)
        return refusals[0]

    def take_step(self):
        self.worlds[1].optimizer._engine._guards = None
        if self.mode == "keep":
            return self.both(lambda world: world.optimizer.step())
        return self.both(World.backward_and_step)

    def edit(self, action):
        """After a refusal, mend what is mendable, so that the run goes on."""
        for world in self.worlds:
            action(world)
        if self.take_step():
            self.both(self._mend)

    @staticmethod
    def _mend(world):
        for group in world.optimizer.param_groups:
            group["lr"] = group["lr"] and abs(group.get("schedule_lr", group["lr"]))
        world.optimizer.zero_grad()
        world.optimizer.reset_state()

    @rule(
        seed=SEED,
        count=st.integers(1, 3),
        dropped=st.sets(INDEX, max_size=2),
        layout=LAYOUT,
        wide=st.booleans(),
    )
    def steps(self, seed, count, dropped, layout, wide):
        for at in range(count):
            self.edit(lambda world: world.step(seed + at, dropped, layout, wide))  # noqa: B023

    @rule(seed=SEED)
    def plain_steps(self, seed):
        self.steps(seed, 3, set(), "plain", False)

    @rule(at=INDEX, kind=one_of(["none", "infinite", "expanded", "short"]))
    def odd_gradient(self, at, kind):
        def action(world):
            param = world.param(at)
            grad = torch.full((), math.inf if kind == "infinite" else 0.5, dtype=param.dtype)
            param.grad = None if kind == "none" else world.guards.copy(grad).expand(param.shape)
            if kind == "short":
                param.grad.data = world.guards.copy(torch.ones(1, 1, 1, dtype=param.dtype))

        self.edit(action)

    @rule(group=GROUP)
    def add_group(self, group):
        self.both(lambda world: world.optimizer.add_param_group(world.group(*group)))

    @rule(at=INDEX, key=one_of(sorted(OPTIONS)), which=INDEX)
    def change_option(self, at, key, which):
        groups = [w.optimizer.param_groups[at % len(w.optimizer.param_groups)] for w in self.worlds]
        if key in groups[0]:
            old = groups[0][key]
            for group in groups:
                group[key] = OPTIONS[key][which % len(OPTIONS[key])]
            if self.take_step():
                for group in groups:
                    group[key] = old

    @rule(at=INDEX, layout=LAYOUT, dtype=one_of([None, None, *DTYPES[:3]]), in_place=st.booleans())
    def move_weight(self, at, layout, dtype, in_place):
        def action(world):
            param = world.param(at)
            world.guards.retire(param)
            new = world.guards.copy(param.to(dtype or param.dtype), layout)
            if in_place and new.dtype == param.dtype:
                with torch.no_grad():
                    param.set_(new)
            else:
                param.data = new

        self.edit(action)

    @rule(at=INDEX)
    def resize_weight(self, at):
        def action(world):
            world.guards.retire(param := world.param(at))
            param.data = world.guards.copy(drawn((6, 70), 0).to(param.dtype))

        self.edit(action)

    @rule(at=INDEX, which=INDEX, layout=LAYOUT, kind=one_of(["key", "data", "double", "cut"]))
    def move_state(self, at, which, layout, kind):
        def action(world):
            entry, key = world.entry(at, which)
            if key:
                world.guards.retire(old := entry[key])
                changed = {"double": old.double(), "cut": old.flatten()[1:]}.get(kind, old)
                new = world.guards.copy(changed, layout)
                entry[key], old.data = (old, new) if kind in ("data", "cut") else (new, old.data)

        self.edit(action)

    @rule(at=INDEX, which=INDEX, kind=one_of(["zero", "delete", "clear", "count", "slot"]))
    def edit_state(self, at, which, kind):
        def action(world):
            entry, key = world.entry(at, which)
            if key and kind == "slot":
                values = drawn(world.param(at).shape, which).abs()
                with suppress(*REFUSALS):
                    slot = re.sub("_(codes|levels|ratios|steps)$", "", key)
                    world.optimizer.write_slot(world.param(at), slot, values)
            elif key and kind == "count" and "step" in entry:
                entry["step"].fill_(which)
            elif key and kind == "zero":
                entry[key].zero_()
            elif key:
                entry.pop(key) if kind == "delete" else entry.clear()

        self.edit(action)

    @rule(at=INDEX)
    def reorder(self, at):
        groups = self.worlds[0].optimizer.param_groups
        self.edit(lambda world: world.optimizer.param_groups[at % len(groups)]["params"].reverse())

    @rule(pickled=st.booleans())
    def replace_by_a_copy(self, pickled):
        def action(world):
            old = world.optimizer
            old.zero_grad()  # torch cannot copy a gradient of another dtype.
            world.optimizer = pickle.loads(pickle.dumps(old)) if pickled else copy.deepcopy(old)
            for value in contents(old).values():
                if isinstance(value, torch.Tensor):
                    world.guards.retire(value)

        for world in self.worlds:
            action(world)
        self.plain_steps(0)

    @rule(bits=one_of([None, None, 4, 8, 32]))
    def save(self, bits):
        def action(world):
            world.saved = through_a_file(world.optimizer.state_dict(state_bits=bits))

        self.both(action)

    @rule(convert=st.booleans(), strict=st.booleans())
    def load(self, convert, strict):
        self.both(lambda it: it.optimizer.load_state_dict(it.saved, convert=convert, strict=strict))
        self.edit(lambda world: None)

    @rule()
    def look_at_evaluation_weights(self):
        self.both(lambda world: world.optimizer.eval())
        self.both(lambda world: world.optimizer.train())


@pytest.mark.parametrize("runs", [25, pytest.param(1000, marks=pytest.mark.full)])
def test_no_sequence_of_edits_gives_a_wrong_update_or_a_stray_write(runs):
    limits = settings(
        max_examples=runs,
        stateful_step_count=15,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate] if runs < 100 else list(Phase),  # Shrinking takes minutes.
    )
    run_state_machine_as_test(RandomEdits, settings=limits)
