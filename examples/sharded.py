"""Trains under FSDP2 on the CPU, and resumes from its checkpoint at any number of ranks.

torchrun --standalone --nproc-per-node 2 -m examples.sharded checkpoint
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import downslope as ds
from downslope.tools.compare.text_task import Transformer, batches, load_text

RECIPE = {
    "optimizer": {"type": "muon_8bit", "lr": 0.02, "fallback": {"lr": 3e-3}},
    "schedule": {"type": "cosine", "steps": 600, "warmup": {"steps": 10}},
    "clip": {"global_norm": 1.0},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder to resume from and to save in")
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, mesh = Transformer(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = ds.build(model, RECIPE)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if (args.checkpoint / ".metadata").exists():
        dcp.load(saved := state(), checkpoint_id=args.checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )

    seed = 1000 * optimizer.scheduler.last_epoch + dist.get_rank()
    windows = batches(load_text()[0], 16, seed)
    for _ in range(args.steps):
        loss = model(next(windows))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    dcp.save(state(), checkpoint_id=args.checkpoint)
    if dist.get_rank() == 0:
        step, size = optimizer.scheduler.last_epoch, optimizer.memory().total_bytes
        print(f"step {step}: loss {loss.item():.3f}, {size:,} bytes of state here")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
