"""Step 3: sharding, paging, gradient modes and checkpoints on one rank, and compute-sanitizer."""

import gc
import os
import shutil
import subprocess
import sys
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import downslope as ds
from benchmarks.gpu import odd_shapes
from benchmarks.gpu.kernels import COMPARISONS, backends, distance, flattened
from benchmarks.gpu.runner import Skip

PARALLEL = True
RECIPES = "adamw_8bit", "adamw_4bit", "muon", "prodigy"
"""Names in step 1's table."""


class Layer(nn.Linear):
    """Its gradients are elementwise, so no way of running it rounds them differently."""

    def forward(self, generator):
        return sum(
            (param - torch.rand(param.shape, generator=generator, device=param.device))
            .square()
            .sum()
            for param in (self.weight, self.bias)
        )


class Model(nn.Sequential):
    def forward(self, generator):
        return sum(layer(generator) for layer in self)


def plain(model, recipe):
    return ds.build(model, recipe)


def paged(model, recipe):
    return ds.build(model, recipe | {"paged": True})


def fsdp2(model, recipe, build=plain):
    mesh = init_device_mesh(model[0].weight.device.type, (1,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return build(model, recipe)


def with_gradients(mode):
    return lambda model, recipe: ds.build(model, recipe | {"gradients": mode})


def offloaded(model, recipe):
    return ds.build(model, recipe | {"gradients": "offload", "backend": "cpu"})


WAYS = {
    "plain": plain,
    "paged": paged,
    "fsdp2": fsdp2,
    "fsdp2_paged": partial(fsdp2, build=paged),
    "zero": ds.zero,
    "release": with_gradients("release"),
    "fsdp2_compress": partial(fsdp2, build=with_gradients("compress")),
    "fsdp2_release": partial(fsdp2, build=with_gradients("release")),
    "offload": offloaded,
    "fsdp2_offload": partial(fsdp2, build=offloaded),
}
"""Each makes an optimizer from a model and a recipe, and must give the result of `plain`."""


class Run:
    """A new model and optimizer, and the device memory that they take from here on."""

    def __init__(self, setup, way, recipe, dtype):
        self._setup = setup
        gc.collect()
        if not setup.dry:
            torch.cuda.reset_peak_memory_stats()
            self._held = torch.cuda.memory_allocated()
        torch.manual_seed(0)
        layers, rows, columns = (2, 4, 32) if setup.dry else (12, 2048, 2048)
        make = partial(Layer, columns, rows, device=setup.device, dtype=dtype)
        self.model = Model(*(make() for _ in range(layers)))
        self.optimizer = WAYS[way](self.model, recipe)

    def train(self, steps):
        """Returns the weights."""
        for step in steps:
            loss = self.model(torch.Generator(self._setup.device).manual_seed(step))
            self.optimizer.backward(loss)
            self.optimizer.step()
            self.optimizer.zero_grad()
        params = (param.detach() for param in self.model.parameters())
        return flattened(p.full_tensor() if isinstance(p, DTensor) else p for p in params)

    def peak_mb(self):
        return None if self._setup.dry else (torch.cuda.max_memory_allocated() - self._held) / 1e6


def _start_one_rank(setup, folder):
    for library in ("NCCL", "GLOO"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    if not setup.dry:
        torch.cuda.set_device(setup.device)
    store = dist.FileStore(str(folder / "store"), 1)
    dist.init_process_group("gloo" if setup.dry else "nccl", store=store, rank=0, world_size=1)


def train_and_resume(setup, way, name):
    """It gives a plain run's weights, and the same bits again after `save` and `load`."""
    recipe, dtype, tolerance = COMPARISONS[name]
    if way.endswith("compress"):
        # Its gradients have 8 bits, and so may flip the rounding of a coarse 4-bit code.
        tolerance = 0.1 if name == "adamw_4bit" else COMPARISONS["adamw_8bit"][2]
    first, second = (range(1), range(1, 2)) if setup.dry else (range(4), range(4, 8))
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["DOWNSLOPE_CACHE_DIR"] = temporary  # A dry run's pages are files in it.
        _start_one_rank(setup, folder)
        start = partial(Run, setup, recipe=recipe | {"backend": "triton"}, dtype=dtype)
        run = start("plain")
        initial, expected, plain_peak = run.train([]), run.train([*first, *second]), run.peak_mb()
        del run

        run = start(way)
        run.train(first)
        peak, state = run.peak_mb(), run.optimizer.memory().total_bytes / 1e6
        setup.note({"state_mb": state, "peak_mb": peak, "plain_peak_mb": plain_peak})
        ds.save(run.optimizer, folder / "run.pt", {"model": run.model.state_dict()})
        setup.note({"peak_mb_with_save": run.peak_mb()})
        weights = run.train(second)
        assert backends(run.optimizer) == ["cpu" if way.endswith("offload") else "triton"]
        setup.note({"distance": (apart := distance(weights, expected, initial))})
        assert apart == 0 if way in ("plain", "paged") else apart < tolerance
        del run

        run = start(way)
        saved = ds.load(run.optimizer, folder / "run.pt")["model"]
        set_model_state_dict(run.model, saved, options=StateDictOptions(full_state_dict=True))
        setup.note({"peak_mb_of_load": run.peak_mb()})
        assert run.train(second).equal(weights), "the resumed run differs"
        if way in ("paged", "offload") and not setup.dry:
            assert peak < plain_peak, "it saved no memory"
        dist.destroy_process_group()


def sanitize(setup, names):
    """Without torch's caching allocator, each tensor is an allocation with bounds of its own."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    tool = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    options = "--tool=memcheck --target-processes=application-only --report-api-errors=no"
    prefix = [tool, *options.split(), "--error-exitcode=1"] if tool and not setup.dry else []
    command = [*prefix, sys.executable, "-m", odd_shapes.__name__, str(setup.device), *names]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    setup.note({"sanitizer": tool if prefix else None, "report": done.stdout[:4000]})
    assert done.returncode == 0, f"it ended with code {done.returncode}"
    if not prefix:
        missing = "is not used in a dry run" if tool else "is not on PATH or in CUDA_HOME"
        raise Skip(f"compute-sanitizer {missing}, so only the results were checked")
    assert "ERROR SUMMARY: 0 errors" in done.stdout


def cases(setup):
    """A dry run has each way once, and odd shapes for the recipes that step 1 lacks."""
    pairs = [(way, name) for way in WAYS for name in RECIPES]
    # A case has one core, on which Muon's products would outlast it. Step 4 offloads Muon.
    pairs = [(way, name) for way, name in pairs if not (way.endswith("offload") and name == "muon")]
    batches = [[name] for name in odd_shapes.RECIPES]
    if setup.dry:
        pairs = list(zip(WAYS, cycle(RECIPES)))
        batches = [[key for key, row in odd_shapes.RECIPES.items() if row != COMPARISONS.get(key)]]
    return {f"sanitizer {' '.join(names)}": partial(sanitize, names=names) for names in batches} | {
        f"{way} {name}": partial(train_and_resume, way=way, name=name) for way, name in pairs
    }
