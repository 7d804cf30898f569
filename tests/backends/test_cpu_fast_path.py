"""The CPU's fast path for blocks, beside the torch back end, which has none."""

import math
import mmap
from functools import cache

import pytest
import torch
from llvmlite import binding as llvm

import downslope as ds
from downslope.backends import selection
from downslope.backends.cpu import machine
from downslope.backends.cpu.kernel import CpuKernel
from downslope.backends.launch import DTYPES, Column, Extent
from downslope.ir.graph import Graph, Level
from downslope.ir.ops import block_max, block_min, minimum, shortcut, where

from support.guards import before_a_closed_page
from support.helpers import give_gradients, make_params

SHAPES = [(40, 64), (40, 34), (40, 62), (9, 288), (9, 290), (9, 260), (9, 258), (5, 1330)]
"""Rows of whole vectors, rows whose last vector overlaps, and rows that need a mask."""


@pytest.fixture(params=["this cpu", "avx2"])
def cpu(request, monkeypatch):
    """AVX2 has code of its own, which a CPU with AVX-512 can run too."""
    if request.param == "avx2":
        if not llvm.get_host_cpu_features().get("avx2") or machine.stops_at_avx2():
            pytest.skip("this CPU has no AVX2, or nothing else")
        monkeypatch.setattr(machine, "_cpu", lambda: ("haswell", ""))
        monkeypatch.setattr(machine, "_toolchain", cache(machine._toolchain.__wrapped__))
        monkeypatch.setattr(selection, "_cpu_kernel", CpuKernel)


def state_and_weights(bits, dtype, backend):
    params = make_params(SHAPES, dtype)
    optimizer = ds.AdamW(params, state_bits=bits, min_quantized_size=0, backend=backend)
    for step in range(4):
        give_gradients(params, step)
        if step == 3:  # A second moment that was above zero can then become zero.
            optimizer.param_groups[0]["betas"] = 0.9, 0.0
        for param in params:  # Each of these takes only a few blocks off the fast path.
            param.grad[0, -1] = 0 if step < 2 else 1
            param.grad[1, 0] = 1 if step < 3 else 0
            param.grad[-1, 0] = [1, math.inf, 1, 1][step]
            param.grad[len(param) // 2, -2] = [1, 1, 1e30, math.nan][step]
        optimizer.step()
    return optimizer.state_dict()["state"], params


@pytest.mark.parametrize(("bits", "dtype"), [(8, torch.float32), (4, torch.bfloat16)])
def test_ordinary_and_unusual_blocks_give_the_same_bits(bits, dtype, cpu):
    ours, expected = (state_and_weights(bits, dtype, backend) for backend in ("cpu", "torch"))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(not hasattr(mmap, "PROT_READ"), reason="needs mprotect")
def test_narrow_values_in_rows_of_every_length_stay_in_their_buffers(cpu):
    graph = Graph()
    kinds = {"x": "i32", "count": "u8", "code": "i8", "half": "i16"}
    x, count, code, half = (graph.load(*it) for it in kinds.items())
    size = minimum(x >> 16, 127)
    is_small = block_max(half) < 0
    graph.store("code", "i8", where(x < 0, 0 - size, size) + 300)
    graph.store("count", "u8", shortcut(where(code < 99, count, x), count, code < 99) + 1)
    graph.store("half", "i16", where(is_small, half, half + code))
    graph.store("least", "i32", block_min(x), Level.BLOCK)

    generator, cases = torch.Generator().manual_seed(0), []
    for length in range(1, 70):
        bits = torch.randint(-(2**31), 2**31, (4, 7, length), generator=generator)
        bits[0] >>= torch.randint(0, 33, (7, length), generator=generator)
        case = {name: it.to(DTYPES[kinds[name]]) for name, it in zip(kinds, bits, strict=True)}
        case["code"][1::3].clamp_(max=98)
        case["code"][2::3].clamp_(max=98)
        case["half"][::2].clamp_(max=-1)
        cases.append(case | {"least": torch.zeros(7, 1, dtype=torch.int32)})
    found = [{name: before_a_closed_page(it) for name, it in case.items()} for case in cases]
    columns = {name: Column.of([case[name] for case in found]) for name in found[0]}
    CpuKernel(graph.finish())(Extent([case["x"].shape for case in cases]), columns, {})

    for case, ours in zip(cases, found, strict=True):
        x, count, code, half = (case[name].long() for name in kinds)
        size = (x % 2**32 // 2**16).clamp(max=127)
        expected = {
            "code": torch.where(x < 0, -size, size) + 300,
            "count": torch.where(code < 99, count, x) + 1,
            "half": torch.where(half.amax(1, keepdim=True) < 0, half, half + code),
            "least": x.amin(1, keepdim=True),
        }
        for name, values in expected.items():
            assert torch.equal(ours[name], values.to(ours[name].dtype)), (name, x.shape)
