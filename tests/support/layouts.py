"""One model of two layers with two experts each, and ways to spread it over four ranks."""

import zlib
from functools import cache

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import downslope as ds
from downslope.distributed.sharding import Sharding, local, whole

NAMES = [
    f"layers.{layer}.{part}"
    for layer in range(2)
    for part in ("router", "experts.0.weight", "experts.1.weight", "out")
]


@cache
def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


@cache
def line():
    return init_device_mesh("cpu", (torch.distributed.get_world_size(),))


def values(name, step=None):
    """A parameter's first weights, or its gradient at a step."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {step}".encode()))
    return 1 + torch.randn(5, 6, generator=generator, dtype=torch.float64)


def cut(tensor, mesh):
    if mesh is None:
        return tensor
    sharding = Sharding(mesh, (Shard(0),))
    return sharding.wrap(sharding.part(tensor).clone(), tensor.shape)


def parameters(names=NAMES, mesh_of=lambda name: None):
    return {name: torch.nn.Parameter(cut(values(name), mesh_of(name))) for name in names}


def groups_of(params, layers=({}, {})):
    """A group for each layer that is there. Layers with the same options share one."""
    groups = {}
    for name, param in params.items():
        options = layers[int(name.split(".")[1])]
        groups.setdefault(repr(options), {"params": [], **options})["params"].append((name, param))
    return list(groups.values())


def spread(recipe, layers=({}, {}), *, stages=False, experts=None):
    """The outer ranks are the stages, and the inner ones have an expert each. The rest is sharded.

    `experts` are "plain", or "sharded" over the outer ranks.
    """
    stage, peer = grid().get_coordinate()
    names = [it for it in NAMES if not stages or it.startswith(f"layers.{stage}")]
    names = [it for it in names if not experts or f"experts.{1 - peer}" not in it]
    meshes = {"plain": None, "sharded": grid()["outer"]}
    common = grid()["inner"] if stages else line()
    params = parameters(names, lambda it: meshes.get(experts, common) if "exp" in it else common)
    optimizer = ds.build(groups_of(params, layers), recipe)
    if stages:
        optimizer.partition(grid().get_group("outer"))
    if experts:
        own = [param for name, param in params.items() if "experts" in name]
        optimizer.partition_experts(grid().get_group("inner"), own)
    return params, optimizer


def take_step(params, optimizer, step, factors=None):
    """A backward pass that gives `values`, times any `factors`. With None, there is no gradient."""
    optimizer.zero_grad()
    terms = []
    for name, param in params.items():
        if (factor := (factors or {}).get(name, 1.0)) is not None:
            grad = local(cut(values(name, step) * factor, getattr(param, "device_mesh", None)))
            own = param.to_local() if Sharding.of(param) else param
            terms.append((own * grad).sum())
    if terms:
        optimizer.backward(sum(terms))
    optimizer.step()


def assert_same_weights(params, expected):
    for name, param in params.items():
        torch.testing.assert_close(whole(param.detach()), expected[name], rtol=1e-10, atol=1e-10)
