"""What every algorithm promises. A subclass supplies the fixture `name`."""

import copy
import math
import pickle

import pytest
import torch

import downslope as ds
from downslope.algorithms.registry import ALGORITHMS

from support.helpers import (
    assert_equal,
    assert_same_optimizer,
    clones,
    give_gradients,
    make_params,
    params_of,
    through_a_file,
    train,
    unchanged,
)
from support.storage_contract import StorageContract
from support.variants import fullest, shapes_for, variants


class Contract(StorageContract):
    @pytest.fixture
    def recipe(self, name, fused):
        return fullest(name) | {"backend": fused}

    def test_each_option_changes_the_result(self, name):
        def result(recipe):
            params = make_params(shapes_for(name), torch.float64)
            train(ds.build(params, recipe | {"backend": "torch"}), params, 25)
            return torch.cat([param.detach().flatten() for param in params])

        for variant in variants(name):
            difference = (result(variant.base) - result(variant.changed)).abs().max()
            assert difference > 1e-11, variant

    def test_each_option_is_described(self, name):
        for option, schema in ALGORITHMS[name].options.model_json_schema()["properties"].items():
            assert schema.get("description"), option

    def test_the_back_ends_agree(self, recipe, fused):
        runs = []
        for backend in (fused, "torch"):
            params = make_params([(12, 12), (), (0, 4), (1,), (16,), (33,)], torch.float64)
            optimizer = ds.build(params, recipe | {"backend": backend})
            runs.append((train(optimizer, params, 12), optimizer.state_dict()["state"]))
        torch.testing.assert_close(*runs, rtol=1e-8, atol=1e-10)

    def test_any_thread_count_gives_the_same_bits(self, recipe):
        if ALGORITHMS[recipe["type"]].scratch:
            pytest.skip("torch's matrix products depend on the thread count")
        runs = []
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            params = make_params([(301, 501), (70_001,), (5,)])
            runs.append(ds.build(params, recipe | {"clip": {"global_norm": 1.0}}))
            train(runs[-1], params, 3)
        assert_same_optimizer(runs[0], runs[1])
        assert_same_optimizer(runs[0], runs[2])

    @pytest.mark.parametrize("way", ["checkpoint", "deepcopy", "pickle"])
    def test_resume_is_exact(self, recipe, way):
        params = make_params()
        optimizer = ds.build(params, recipe | {"clip": {"tensor_norm": 3.0}})
        train(optimizer, params, 7)
        if way == "checkpoint":
            resumed = ds.build(clones(params), optimizer.recipe)
            resumed.load_state_dict(through_a_file(optimizer.state_dict()))
        else:
            resumed = (
                copy.deepcopy(optimizer)
                if way == "deepcopy"
                else pickle.loads(pickle.dumps(optimizer))
            )
        for each in (optimizer, resumed):
            train(each, params_of(each), 7, start=7)
        assert_same_optimizer(optimizer, resumed)

    def test_reset_gives_a_fresh_start(self, recipe):
        params = make_params()
        optimizer = ds.build(params, recipe)
        train(optimizer, params, 5)
        optimizer.reset_state()
        fresh = ds.build(clones(params), recipe)
        for each in (optimizer, fresh):
            train(each, params_of(each), 5)
        assert_same_optimizer(optimizer, fresh)

    def test_a_parameter_without_a_gradient_rests(self, recipe):
        params = make_params()
        optimizer = ds.build(params, recipe)
        start = clones(params)
        train(optimizer, params[1:], 3)
        assert_equal(params[0], start[0])
        assert not optimizer.state.get(params[0])

        resumed = ds.build(clones(params), recipe)
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
        for each in (optimizer, resumed):
            train(each, params_of(each), 1)
            assert each.state[params_of(each)[0]]["step"] == 1
        assert_same_optimizer(optimizer, resumed)

    def test_layouts_do_not_matter_and_are_kept(self, recipe, backend):
        shapes = [(6, 5, 2, 2), (8, 8), (8, 8), (8, 8), (4, 6)]
        plain, odd = make_params(shapes, torch.float64), make_params(shapes, torch.float64)
        odd[0].data = odd[0].data.contiguous(memory_format=torch.channels_last)
        odd[1].data = odd[1].data.t().contiguous().t()
        base = torch.full((8, 17), 7.0, dtype=torch.float64, device=odd[2].device)
        odd[2].data = base[:, 1::2].copy_(odd[2].data)
        strides = [param.stride() for param in odd]
        optimizers = [ds.build(params, recipe | {"backend": backend}) for params in (plain, odd)]
        for step in range(5):
            for params in (plain, odd):
                give_gradients(params, step)
                params[4].grad = params[4].grad[:1].expand(4, 6)
            plain[4].grad = plain[4].grad.contiguous()
            odd[3].grad = odd[3].grad.t().contiguous().t()
            for optimizer in optimizers:
                optimizer.step()
        torch.testing.assert_close(odd, plain, rtol=1e-9, atol=1e-11)
        assert [param.stride() for param in odd] == strides
        assert (odd[3].grad.stride(), odd[4].grad.stride()) == ((1, 8), (0, 1))
        assert (base[:, ::2] == 7).all()

    def test_clipping_equals_clipping_first(self, recipe, backend):
        ours, theirs = (make_params([(9, 9), (12, 12), (37,)], torch.float64) for _ in "ab")
        clip = {"global_norm": 9.0, "tensor_norm": 5.0, "value": 0.5}
        folded = ds.build(ours, recipe | {"clip": clip, "backend": backend})
        separate = ds.build(theirs, recipe | {"backend": backend})
        for step in range(6):
            give_gradients(ours, step)
            give_gradients(theirs, step)
            before = [param.grad.clone() for param in ours]
            torch.nn.utils.clip_grad_norm_(theirs, 9.0)
            for param in theirs:
                torch.nn.utils.clip_grad_norm_(param, 5.0)
            torch.nn.utils.clip_grad_value_(theirs, 0.5)
            folded.step()
            separate.step()
            assert_equal([param.grad for param in ours], before)
        torch.testing.assert_close(ours, theirs, rtol=1e-7, atol=1e-9)

    @pytest.mark.parametrize("steps_before", [0, 3])
    def test_a_skipped_step_changes_nothing(self, recipe, steps_before):
        params = make_params()
        optimizer = ds.build(params, recipe | {"nonfinite": "skip"})
        train(optimizer, params, steps_before)
        give_gradients(params, 9)
        params[-1].grad[-1] = math.nan
        with unchanged(optimizer):
            optimizer.step()
        assert optimizer.last_step.skipped

    def test_a_call_that_only_asks_for_state_uses_no_step(self, recipe):
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        runs = []
        for ask in (False, True):
            model = torch.nn.ParameterList(make_params())
            runs.append(ds.build(list(model), recipe | {"weight_decay": 0.1}))
            if ask:
                assert len(get_optimizer_state_dict(model, runs[-1])["state"]) == len(model)
            with torch.no_grad():
                model[0].mul_(2)  # As when the weights are loaded afterwards.
            train(runs[-1], list(model), 4)
        assert_same_optimizer(*runs)

    def test_complex_weights_are_pairs_of_reals(self, recipe, backend):
        params = make_params(dtype=torch.complex128)
        optimizer = ds.build(params, recipe | {"backend": backend})
        pairs = clones([torch.view_as_real(param) for param in params])
        real = ds.build(pairs, recipe | {"backend": backend})
        for step in range(4):
            give_gradients(params, step)
            for param, pair in zip(params, pairs, strict=True):
                pair.grad = torch.view_as_real(param.grad).clone()
            params[0].grad = params[0].grad.conj().resolve_conj().conj()
            if ALGORITHMS[recipe["type"]].scratch:
                with pytest.raises(ds.StepError, match="complex"):
                    optimizer.step()
                return
            optimizer.step()
            real.step()
        assert_equal([torch.view_as_real(param) for param in params], pairs)

    def test_kernels_stay_inside_their_tensors(self, recipe):
        params, guarded = make_params([(1,), (15,), (17,), (3, 11), (33, 65)]), []

        def guard(tensor):
            base = torch.full((tensor.numel() + 64,), 77, dtype=tensor.dtype, device=tensor.device)
            guarded.append(base)
            return base[31:-33].view(tensor.shape).copy_(tensor)

        optimizer = ds.build(params, recipe)
        train(optimizer, params, 2)
        for param in params:
            param.data = guard(param.data)
            optimizer.state[param] = {k: guard(v) for k, v in optimizer.state[param].items()}
        addresses = [v.data_ptr() for param in params for v in optimizer.state[param].values()]
        train(optimizer, params, 2)
        assert addresses == [v.data_ptr() for p in params for v in optimizer.state[p].values()]
        assert all((base[:31] == 77).all() and (base[-33:] == 77).all() for base in guarded)
