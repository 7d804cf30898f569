"""What only a real GPU can show. `make gpu` runs it, and it is skipped where there is none."""

import os

import pytest
import torch

import downslope as ds
from downslope.algorithms.registry import ALGORITHMS
from downslope.backends.triton import offload
from downslope.testing import Contract

from support import helpers
from support.helpers import KERNEL_TYPES, assert_equal, make_params, params_of, train
from support.matrix import COVER, Case

DEVICE = os.environ.get("DOWNSLOPE_TEST_DEVICE", "cuda")
"""The dry run of `make gpu` asks for the CPU."""
if DEVICE == "cuda" and not torch.cuda.is_available():
    pytest.skip("there is no GPU", allow_module_level=True)


@pytest.fixture(autouse=True)
def _on_the_gpu(monkeypatch):
    monkeypatch.setattr(helpers, "device", DEVICE)


@pytest.fixture
def fused():
    return "triton"


@pytest.fixture(params=KERNEL_TYPES)
def name(request):
    return request.param


class TestContract(Contract):
    device, backend = DEVICE, "triton"

    @pytest.fixture(params=KERNEL_TYPES)
    def name(self, request):
        return request.param


def test_auto_takes_triton():
    optimizer = ds.AdamW(make_params())
    train(optimizer, params_of(optimizer), 1)
    assert {row.backend for row in optimizer.explain().rows} == {"triton"}


@pytest.mark.parametrize("case", COVER, ids=str)
def test_streamed_state_equals_resident_state(case, monkeypatch):
    monkeypatch.setattr(offload, "PAGE_CHUNKS", 2)
    shapes = [(300, 520), (33, 35), (70_001,)]
    resident, paged = (case.run(shapes, "triton", paged=paged) for paged in (False, True))
    assert_equal(params_of(paged), params_of(resident))
    assert_equal(paged.state_dict()["state"], resident.to("cpu").state_dict()["state"])


def test_offload_leaves_only_the_weights_on_the_device_and_races_with_nothing():
    """The tensors are large, so that their copies take longer than the kernels around them."""
    params = make_params([(4096, 2048)] * 8)
    twins, held = helpers.clones(it.cpu() for it in params), torch.cuda.memory_allocated()
    for optimizer in (ds.AdamW(params, gradients="offload"), ds.AdamW(twins)):
        for _ in range(4):
            for _ in range(2):
                sum((it * it).sum() for it in params_of(optimizer)).backward()
            params_of(optimizer)[0].data.clamp_(-1, 1)
            optimizer.step()
            optimizer.zero_grad()
        assert torch.cuda.memory_allocated() <= held
    assert_equal([it.cpu() for it in params], twins)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("monitor", [False, True])
def test_a_step_does_not_wait(name, paged, monitor):
    if ALGORITHMS[name].joint:
        pytest.skip("its estimate is made on the host")
    clip = {"global_norm": 1.0, "value": 0.1}
    recipe = {"type": name, "paged": paged, "clip": clip, "nonfinite": "propagate"}
    optimizer = ds.build(make_params(), recipe | {"monitor": monitor})
    train(optimizer, params_of(optimizer), 3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.last_step.clipped


@pytest.mark.parametrize("paged", [False, True])
def test_monitor_gives_the_norms_of_the_step(name, paged):
    params = make_params()
    optimizer = ds.build(params, {"type": name, "paged": paged, "monitor": 3, "backend": "triton"})
    before = helpers.clones(train(optimizer, params, 2))
    train(optimizer, params, 1, start=2)
    for new, old, found in zip(params, before, optimizer.stats().values(), strict=True):
        expected = [it.double().norm().item() for it in (new.grad, new, new - old)]
        assert found[:3] == pytest.approx(expected)


@pytest.mark.parametrize("nonfinite", ["skip", "propagate"])
def test_parameters_on_several_devices(nonfinite):
    places = ["cuda:0", f"cuda:{torch.cuda.device_count() - 1}", "cpu"]
    for devices in (places, [*places[:2], "cuda:0"]):
        runs = []
        for where in (devices, ["cpu"] * 3):
            pairs = zip(make_params(dtype=torch.float64), where, strict=True)
            params = [torch.nn.Parameter(param.detach().to(device)) for param, device in pairs]
            optimizer = ds.Prodigy(params, clip={"global_norm": 1.0}, nonfinite=nonfinite)
            runs.append([param.cpu() for param in train(optimizer, params, 5)])
        torch.testing.assert_close(*runs)


def test_a_tensor_of_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("it needs 16 GB")
    param = torch.ones(2**23 + 1, 256, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = ds.Lion([param], lr=0.5, state_bits=8, clip={"global_norm": 1e9})
    optimizer.step()
    assert param.detach().aminmax() == (0.5, 0.5)
    assert optimizer.last_step.grad_norm == pytest.approx(param.numel() ** 0.5)


def test_a_cuda_graph_is_refused():
    optimizer = Case("adamw", 32, torch.float32, None).run([(8, 8)], "triton")
    with pytest.raises(ds.StepError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
