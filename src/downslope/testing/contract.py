"""What every algorithm promises."""

import copy
import math
import pickle
import zlib
from pathlib import Path

import pytest
import torch
from torch import Tensor

from downslope.algorithms.base import works_on_matrices
from downslope.algorithms.registry import ALGORITHMS
from downslope.errors import ConfigError, SkippedStepWarning, StepError
from downslope.optimizer import build
from downslope.testing.gradients import may_hold
from downslope.testing.problem import (
    assert_equal,
    assert_same_optimizer,
    clones,
    give_gradients,
    params_of,
    through_a_file,
    train,
    unchanged,
)
from downslope.testing.storage import FORMS, Stored, in_form
from downslope.testing.transforms import TransformContract
from downslope.testing.variants import Recipe, fullest, variants

_HINT = "give its `values` or `needs` in the algorithm's contract_hints"


def _with_decay(recipe: Recipe, decay: float) -> Recipe:
    has_decay = "weight_decay" in ALGORITHMS[recipe["type"]].options.model_fields
    return recipe | {"weight_decay": decay} if has_decay else recipe


class Contract(TransformContract):
    """Subclass it under a name that starts with `Test`, and set `algorithm` to a registered name.

    The tests run on the CPU's kernels, unless the subclass sets `device` and `backend`. They do not
    know the algorithm's maths, so check that against a reference of your own.
    """

    @pytest.fixture
    def recipe(self, name: str) -> Recipe:
        """The options with the most state."""
        return fullest(name) | {"backend": self.backend}

    @pytest.fixture(params=["fused", "torch"])
    def any_backend(self, request: pytest.FixtureRequest) -> str:
        """`backend`, and then the torch back end."""
        return self.backend if request.param == "fused" else "torch"

    def test_each_option_changes_the_result(self, name: str) -> None:
        results: dict[str, Tensor] = {}  # Most variants have the same base.

        def result(recipe: Recipe) -> Tensor:
            if (key := repr(recipe)) not in results:
                params = self._params(ALGORITHMS[name].contract_hints.shapes, torch.float64)
                train(build(params, recipe | {"backend": "torch"}), params, 25)
                results[key] = torch.cat([param.detach().flatten() for param in params])
            return results[key]

        for variant in variants(name):
            try:
                difference = (result(variant.base) - result(variant.changed)).abs().max()
            except ConfigError as error:
                pytest.fail(f"{variant} is refused ({error}); {_HINT}")
            assert difference > 1e-11, f"{variant} changes nothing; use the option, or {_HINT}"

    def test_each_option_is_described(self, name: str) -> None:
        for option, schema in ALGORITHMS[name].options.model_json_schema()["properties"].items():
            assert schema.get("description"), option

    def test_the_back_ends_agree(self, recipe: Recipe) -> None:
        runs = []
        for backend in (self.backend, "torch"):
            params = self._params([(12, 12), (), (0, 4), (1,), (16,), (33,)], torch.float64)
            optimizer = build(params, recipe | {"backend": backend})
            runs.append((train(optimizer, params, 12), optimizer.state_dict()["state"]))
        torch.testing.assert_close(*runs, rtol=1e-8, atol=1e-10)

    def test_any_thread_count_gives_the_same_bits(
        self, recipe: Recipe, request: pytest.FixtureRequest
    ) -> None:
        if ALGORITHMS[recipe["type"]].scratch:
            pytest.skip("torch's matrix products depend on the thread count")
        runs, before = [], torch.get_num_threads()
        request.addfinalizer(lambda: torch.set_num_threads(before))
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            params = self._params([(301, 501), (70_001,), (5,)])
            runs.append(build(params, recipe | {"clip": {"global_norm": 1.0}}))
            train(runs[-1], params, 3)
        assert_same_optimizer(runs[0], runs[1])
        assert_same_optimizer(runs[0], runs[2])

    @pytest.mark.parametrize("way", ["checkpoint", "deepcopy", "pickle"])
    def test_resume_is_exact(self, recipe: Recipe, way: str) -> None:
        params = self._params()
        optimizer = build(params, recipe | {"clip": {"tensor_norm": 3.0}})
        train(optimizer, params, 7)
        if way == "checkpoint":
            resumed = build(clones(params), optimizer.recipe)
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

    def test_reset_gives_a_fresh_start(self, recipe: Recipe) -> None:
        params = self._params()
        optimizer = build(params, recipe)
        train(optimizer, params, 5)
        optimizer.reset_state()
        fresh = build(clones(params), recipe)
        for each in (optimizer, fresh):
            train(each, params_of(each), 5)
        assert_same_optimizer(optimizer, fresh)

    def test_a_parameter_without_a_gradient_rests(self, recipe: Recipe) -> None:
        params = self._params()
        optimizer = build(params, recipe)
        start = clones(params)
        train(optimizer, params[1:], 3)
        assert_equal(params[0], start[0])
        assert not optimizer.state.get(params[0])

        resumed = build(clones(params), recipe)
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
        for each in (optimizer, resumed):
            train(each, params_of(each), 1)
            assert each.state[params_of(each)[0]]["step"] == 1
        assert_same_optimizer(optimizer, resumed)

    def test_layouts_do_not_matter_and_are_kept(self, recipe: Recipe, any_backend: str) -> None:
        shapes = [(6, 5, 2, 2), (8, 8), (8, 8), (8, 8), (4, 6)]
        plain, odd = self._params(shapes, torch.float64), self._params(shapes, torch.float64)
        odd[0].data = odd[0].data.contiguous(memory_format=torch.channels_last)
        odd[1].data = odd[1].data.t().contiguous().t()
        base = torch.full((8, 17), 7.0, dtype=torch.float64, device=odd[2].device)
        odd[2].data = base[:, 1::2].copy_(odd[2].data)
        strides = [param.stride() for param in odd]
        optimizers = [build(params, recipe | {"backend": any_backend}) for params in (plain, odd)]
        for step in range(5):
            plain[4].grad = give_gradients(plain, step)[4][:1].repeat(4, 1)
            grads = give_gradients(odd, step)
            transposed = odd[3].grad = grads[3].t().contiguous().t()
            expanded = odd[4].grad = grads[4][:1].expand(4, 6)
            for optimizer in optimizers:
                optimizer.step()
        torch.testing.assert_close(odd, plain, rtol=1e-9, atol=1e-11)
        assert [param.stride() for param in odd] == strides
        assert odd[3].grad is transposed
        assert odd[4].grad is expanded
        assert (transposed.stride(), expanded.stride()) == ((1, 8), (0, 1))
        assert (base[:, ::2] == 7).all()

    def test_clipping_equals_clipping_first(self, recipe: Recipe, any_backend: str) -> None:
        ours, theirs = (self._params([(9, 9), (12, 12), (37,)], torch.float64) for _ in "ab")
        clip = {"global_norm": 9.0, "tensor_norm": 5.0, "value": 0.5}
        folded = build(ours, recipe | {"clip": clip, "backend": any_backend})
        separate = build(theirs, recipe | {"backend": any_backend})
        for step in range(6):
            before = [grad.clone() for grad in give_gradients(ours, step)]
            give_gradients(theirs, step)
            torch.nn.utils.clip_grad_norm_(theirs, 9.0)
            for param in theirs:
                torch.nn.utils.clip_grad_norm_(param, 5.0)
            torch.nn.utils.clip_grad_value_(theirs, 0.5)
            folded.step()
            separate.step()
            assert_equal([param.grad for param in ours], before)
        torch.testing.assert_close(ours, theirs, rtol=1e-7, atol=1e-9)

    @pytest.mark.parametrize("steps_before", [0, 3])
    def test_a_skipped_step_changes_nothing(self, recipe: Recipe, steps_before: int) -> None:
        params = self._params()
        optimizer = build(params, recipe | {"nonfinite": "skip"})
        train(optimizer, params, steps_before)
        give_gradients(params, 9)[-1][-1] = math.nan
        with unchanged(optimizer), pytest.warns(SkippedStepWarning):
            optimizer.step()
        assert optimizer.last_step.skipped

    def test_a_call_that_only_asks_for_state_uses_no_step(self, recipe: Recipe) -> None:
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        runs = []
        for ask in (False, True):
            model = torch.nn.ParameterList(self._params())
            runs.append(build(list(model), _with_decay(recipe, 0.1)))
            if ask:
                assert len(get_optimizer_state_dict(model, runs[-1])["state"]) == len(model)
            with torch.no_grad():
                model[0].mul_(2)  # As when the weights are loaded afterwards.
            train(runs[-1], list(model), 4)
        assert_same_optimizer(*runs)

    def test_complex_weights_are_pairs_of_reals(self, recipe: Recipe, any_backend: str) -> None:
        params = self._params(dtype=torch.complex128)
        optimizer = build(params, recipe | {"backend": any_backend})
        pairs = clones([torch.view_as_real(param) for param in params])
        real = build(pairs, recipe | {"backend": any_backend})
        for step in range(4):
            grads = give_gradients(params, step)
            for grad, pair in zip(grads, pairs, strict=True):
                pair.grad = torch.view_as_real(grad).clone()
            params[0].grad = grads[0].conj().resolve_conj().conj()
            if works_on_matrices(ALGORITHMS[recipe["type"]]):
                with pytest.raises(StepError, match="complex"):
                    optimizer.step()
                return
            optimizer.step()
            real.step()
        assert_equal([torch.view_as_real(param) for param in params], pairs)

    def test_kernels_stay_inside_their_tensors(self, recipe: Recipe) -> None:
        params, guarded = self._params([(1,), (15,), (17,), (3, 11), (33, 65)]), []

        def guard(tensor: Tensor) -> Tensor:
            base = torch.full((tensor.numel() + 64,), 77, dtype=tensor.dtype, device=tensor.device)
            guarded.append(base)
            return base[31:-33].view(tensor.shape).copy_(tensor)

        optimizer = build(params, recipe)
        train(optimizer, params, 2)
        for param in params:
            param.data = guard(param.data)
            optimizer.state[param] = {k: guard(v) for k, v in optimizer.state[param].items()}
        addresses = [v.data_ptr() for param in params for v in optimizer.state[param].values()]
        train(optimizer, params, 2)
        assert addresses == [v.data_ptr() for p in params for v in optimizer.state[p].values()]
        assert all((base[:31] == 77).all() and (base[-33:] == 77).all() for base in guarded)

    def test_a_weight_of_minus_infinity_stays_and_harms_no_other(
        self, recipe: Recipe, any_backend: str
    ) -> None:
        """As a CRF's forbidden transitions are, whose gradient is zero."""
        has_fallback = ALGORITHMS[recipe["type"]].fallback
        params = self._params([(3, 3)] if has_fallback else [(3, 3), (3,)])
        for param in params:
            param.data.zero_().view(-1)[-1] = -math.inf
        optimizer = build(params, _with_decay(recipe, 0.0) | {"backend": any_backend})
        for step in range(6):  # Schedule-free RAdam rests in the first four.
            for grad in give_gradients(params, step):
                grad.view(-1)[-1] = 0
            optimizer.step()
        for weights in (param.detach().flatten() for param in params):
            assert weights[-1] == -math.inf
            assert weights[:-1].isfinite().all()
            assert weights[:-1].any()

    def test_a_first_step_under_inference_mode(self, recipe: Recipe, any_backend: str) -> None:
        runs = []
        for inference in (False, True):
            params = self._params()
            runs.append(build(params, recipe | {"backend": any_backend}))
            give_gradients(params, 0)
            with torch.inference_mode(inference):
                runs[-1].step()
            train(runs[-1], params, 2, start=1)
        assert_same_optimizer(*runs)

    @pytest.fixture
    def transformed_and_stored(self, transformed: Recipe, transform: str) -> Stored:
        """The storage forms take turns, as they know nothing of algorithms or transforms."""
        turn = zlib.crc32(f"{transformed['type']} {transform}".encode())
        return in_form(transformed, *FORMS[turn % len(FORMS)], turn // len(FORMS))

    def test_with_a_transform_the_back_ends_agree(self, transformed: Recipe) -> None:
        self.test_the_back_ends_agree(transformed)

    def test_with_a_transform_resume_is_exact(self, transformed: Recipe) -> None:
        self.test_resume_is_exact(transformed, "checkpoint")
        self.test_resume_is_exact(transformed, "pickle")
        self.test_reset_gives_a_fresh_start(transformed)

    def test_with_a_transform_odd_weights_work(self, transformed: Recipe) -> None:
        self.test_layouts_do_not_matter_and_are_kept(transformed, self.backend)
        self.test_complex_weights_are_pairs_of_reals(transformed, self.backend)
        if "cautious_decay" not in transformed:  # That test turns the decay off.
            self.test_a_weight_of_minus_infinity_stays_and_harms_no_other(transformed, self.backend)

    def test_with_a_transform_storage_works(
        self, transformed_and_stored: Stored, tmp_path: Path
    ) -> None:
        self.test_narrow_storage_follows_full_width(transformed_and_stored)
        self.test_a_paged_resume_equals_an_unpaged_run(transformed_and_stored, tmp_path)
        self.test_memory_is_predicted_and_true(transformed_and_stored)

    @may_hold
    @pytest.mark.usefixtures("small_buckets")
    def test_with_a_transform_the_gradient_modes_work(self, transformed_and_stored: Stored) -> None:
        self.test_release_under_a_global_norm_equals_keep(transformed_and_stored)
        self.test_compress_steps_with_its_sum_as_keep_would(transformed_and_stored)
        self.test_offload_equals_keep_on_the_cpu(transformed_and_stored)
