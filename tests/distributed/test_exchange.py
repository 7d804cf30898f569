"""Row and column sums across shards, and matrices on their way to their owners and back."""

from functools import cache
from itertools import count
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import downslope as ds
from benchmarks.large_models import TYPES, Sizes, check_traffic
from benchmarks.sharding import counting_collectives
from downslope import rules
from downslope.algorithms import muon
from downslope.algorithms.registry import ALGORITHMS
from downslope.distributed.collectives import all_gather_objects
from downslope.distributed.sharding import Sharding, is_dtensor, local, sharded_like, whole

from support.helpers import assert_equal
from support.ranks import ON_ONE_WORKER, feed, make_model, weights
from support.sharded import fsdp, small_waves

pytestmark = ON_ONE_WORKER
MATRICES = [*9 * [(7, 7)], *4 * [(5, 5)], (2, 2)]
STACKS = [(33, 5), (1, 40), (3, 33, 4), (5, 2, 3, 3), (34, 1), (33, 34), (7,)]
RECIPES = {
    "muon": {},
    "apollo": {"rank": 2, "update_proj_gap": 2},
    "soap": {"precondition_frequency": 2},
    "normuon": {},
    "kl_shampoo": {},
    "galore": {"rank": 2, "update_proj_gap": 2},
}


def quick(names, how_many):
    return [
        *names[:how_many],
        *(pytest.param(it, marks=pytest.mark.full) for it in names[how_many:]),
    ]


@cache
def cut(sizes, *dims):
    return Sharding(init_device_mesh("cpu", sizes), tuple(map(Shard, dims)))


def by_rows():
    return cut((dist.get_world_size(),), 0)


def model_of(shapes, sharding=None):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]
    if sharding:
        params = [sharding.wrap(sharding.part(it).contiguous(), it.shape) for it in params]
    return nn.ParameterList(params)


def assert_as_in_one_process(recipe, shapes, sharding, steps=4):
    """Weights and state."""
    plain, model = model_of(shapes), model_of(shapes, sharding)
    one, many = (ds.build(list(it), recipe) for it in (plain, model))
    expected, found = feed(one, plain, range(steps)), feed(many, model, range(steps))
    assert not torch.equal(expected, weights(model_of(shapes)))
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-10)
    for ours, theirs in zip(model, plain, strict=True):
        for key, value in one.state[theirs].items():
            if key.endswith(("_row", "_col")) or key.startswith("gram"):
                torch.testing.assert_close(whole(many.state[ours][key]), value, rtol=1e-9, atol=0)
    return model, many


def delivering_late(in_flight):
    """An all-to-all that spoils its output at once, and reads its input only when it is awaited."""
    real, numbers = dist.all_to_all_single, count()

    def start(output, *args, async_op, **options):
        output.fill_(torch.nan)
        in_flight.add(number := next(numbers))

        def wait():
            real(output, *args, **options)
            in_flight.remove(number)

        return SimpleNamespace(wait=wait)

    return mock.patch.object(dist, "all_to_all_single", start)


def waves_match_one_process(name):
    with small_waves(49), delivering_late(in_flight := set()):
        assert_as_in_one_process({"type": name, **RECIPES[name]}, MATRICES, by_rows())
    assert not in_flight


@pytest.mark.parametrize("name", quick(list(RECIPES), 2))
def test_waves_that_arrive_late_give_the_result_of_one_process(two_ranks, name):
    two_ranks.run(waves_match_one_process, name)


def work_and_travel(gradients):
    """For each matrix that this rank orthogonalises: how many all-to-alls are under way."""
    in_flight, seen, iterate = set(), [], muon.newton_schulz

    def watched(x, triples):
        seen.extend([len(in_flight)] * len(x))
        return iterate(x, triples)

    model = model_of(12 * [(256, 256)], by_rows())
    optimizer = ds.build(list(model), {"type": "muon", "ns_steps": 1, "gradients": gradients})
    with (
        small_waves(1),
        delivering_late(in_flight),
        mock.patch.object(muon, "newton_schulz", watched),
    ):
        optimizer.backward(sum(it.to_local().square().sum() for it in model))
        optimizer.step()
    return seen


def work_overlaps_and_is_shared():
    assert work_and_travel("keep") == [1, 2, 2, 1]
    assert all_gather_objects(None, len(work_and_travel("release"))) == [4, 4, 4]


def test_the_next_and_the_last_matrices_travel_while_each_rank_works_on_its_own(three_ranks):
    three_ranks.run(work_overlaps_and_is_shared)


def stages_exchange_apart():
    """Stage 1 takes fewer steps, so a collective of the world would hang."""
    mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("stage", "outer", "inner"))
    sharding = Sharding(mesh["outer", "inner"], (Shard(0), Shard(1)))
    with counting_collectives() as made:
        assert_as_in_one_process("muon", MATRICES, sharding, steps=2 - dist.get_rank() // 2)
    assert max(it.ranks for it in made) == 2


def test_the_exchange_keeps_to_the_mesh_of_a_stage(four_ranks):
    four_ranks.run(stages_exchange_apart)


def two_hops(name):
    with small_waves(49), delivering_late(set()):
        assert_as_in_one_process({"type": name, **RECIPES[name]}, MATRICES, cut((2, 2), 1, 0))


@pytest.mark.parametrize("name", quick(list(RECIPES), 1))
def test_waves_cross_two_mesh_dimensions(four_ranks, name):
    four_ranks.run(two_hops, name)


def factors_match_one_process(recipe):
    for dims in ((0, 1), (1, 0), (0, 0)):
        shapes = [shape for shape in STACKS if len(shape) > max(dims)]
        with small_waves(80):
            assert_as_in_one_process(recipe, shapes, cut((2, 2), *dims))
    assert_as_in_one_process(recipe, [(3, 33, 4), (2, 3, 33)], cut((2, 2), 2, 1))


@pytest.mark.parametrize("name", quick(["adafactor", "came", "prodigy_schedule_free"], 1))
@pytest.mark.parametrize("backend", quick(["auto", "torch"], 1))
def test_factors_of_any_cut_match_one_process(four_ranks, name, backend):
    four_ranks.run(factors_match_one_process, {"type": name, "backend": backend})


def sum_lines(state, hp):
    state.row_sum("rows", state.g**2)
    state.column_sum("columns", state.g**2)


def weigh_rows(state, hp):
    state.total("of_rows", state.rows**2)


def weigh_columns(state, hp):
    state.total("of_columns", state.columns**2)
    state.matrix_sum("of_matrix", state.columns**2)


def scale_rows(state, hp):
    state.rows = state.rows / state.of_matrix


def by_all_sums(state, hp):
    return state.g * state.rows * (hp.of_rows / hp.of_columns)


class LinesOptions(rules.Options):
    lr: float = 1.0


class Lines(rules.Algorithm):
    name, options, elementwise, row_and_column_sums = "lines", LinesOptions, False, True

    def slots(self, options, shape):
        return {}

    def stages(self, options, step):
        between = rules.RowPass(weigh_rows), rules.ColumnPass(weigh_columns)
        last = rules.RowPass(scale_rows), rules.Update(by_all_sums)
        return [rules.Pass(sum_lines), *between, *last]


def outside_sums_match_one_process():
    with mock.patch.dict(ALGORITHMS):
        ds.register_optimizer(Lines)
        factors_match_one_process("lines")


@pytest.mark.full
def test_totals_over_rows_and_columns_count_each_once(four_ranks):
    four_ranks.run(outside_sums_match_one_process)


def only_sums_travel():
    matrix, experts = (600, 30), (6, 200, 300)
    model, optimizer = assert_as_in_one_process("adafactor", [matrix, experts], by_rows(), 1)
    for param in model:
        param.grad = sharded_like(param, torch.ones_like(local(param)))
    with counting_collectives() as made:
        optimizer.step()
    with counting_collectives() as in_any_step:
        ds.build(list(model), "sgd").step()
    assert 8 * 30 < sum(it.sent for it in made) - sum(it.sent for it in in_any_step) < 8 * 60


def test_adafactor_sends_the_column_sums_of_cut_matrices_and_no_factor(two_ranks):
    two_ranks.run(only_sums_travel)


def factors_cut_by_rows_load(folder):
    """The release cut every factor along its first dimension."""
    model = fsdp(make_model(torch.float64))
    optimizer = ds.build(model, "adafactor")
    feed(optimizer, model, range(2))
    own, named = optimizer.state_dict(), get_optimizer_state_dict(model, optimizer)
    for saved in (own, named):
        saved["state"] = {
            name: {
                key: by_rows().wrap(by_rows().part(x).clone(), x.shape)
                if is_dtensor(x)
                else x.clone()
                for key, x in entry.items()
            }
            for name, entry in saved["state"].items()
        }
    assert local(own["state"][0]["exp_avg_sq_col"]).numel() < 35
    dcp.save(named, checkpoint_id=folder)
    resumed = []
    for is_distributed in (False, True):
        other = fsdp(make_model(torch.float64))
        other.load_state_dict(model.state_dict())
        fresh = ds.build(other, "adafactor")
        if is_distributed:
            dcp.load(target := get_optimizer_state_dict(other, fresh), checkpoint_id=folder)
            set_optimizer_state_dict(other, fresh, target)
        else:
            fresh.load_state_dict(own)
        resumed.append(feed(fresh, other, range(2, 4)))
    assert_equal(resumed, 2 * [feed(optimizer, model, range(2, 4))])


def test_factors_that_were_saved_in_other_pieces_resume_exactly(two_ranks, tmp_path):
    two_ranks.run(factors_cut_by_rows_load, tmp_path)


def traffic_is_by_the_formula(name):
    with small_waves(2**11):
        check_traffic(name, Sizes(2, 48, 24, 72, 60))


@pytest.mark.parametrize("name", quick(sorted(TYPES, key=lambda it: it != "muon"), 1))
def test_the_table_for_large_models_has_the_counted_traffic(three_ranks, name):
    three_ranks.run(traffic_is_by_the_formula, name)
