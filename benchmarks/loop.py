"""Times clipping and the step inside a real training loop, after real backward passes."""

import statistics
import time

import peft
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import downslope as ds
from benchmarks.timing import ClippedAdamW
from benchmarks.workloads import hardware, print_header, print_row

CLIP = {"global_norm": 1.0}
CONTENDERS = {
    "torch's clip and fused AdamW": ClippedAdamW,
    "adamw": lambda params: ds.AdamW(params, clip=CLIP),
    "adamw_8bit": lambda params: ds.AdamW(params, clip=CLIP, state_bits=8),
}


def measure(name, model, rounds=15):
    """The contenders take turns on one model."""
    params = [param for param in model.parameters() if param.requires_grad]
    times = {make(params): [] for make in CONTENDERS.values()}
    for _ in range(2 + rounds):
        for optimizer, record in times.items():
            model.zero_grad()
            model(torch.randint(1000, (1, 32))).logits.square().mean().backward()
            start = time.perf_counter()
            optimizer.step()
            record.append(time.perf_counter() - start)
    peer, *ours = (1e3 * statistics.median(record[2:]) for record in times.values())
    print_row(name, f"{peer:.2f}", *(f"{own:.2f} ({peer / own:.2f}x)" for own in ours))


def main():
    print(hardware(), end="\n\n")
    print_header("ms in a loop", *CONTENDERS)
    tokens = {"vocab_size": 16384, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(n_layer=8, n_embd=512, n_head=8, **tokens))
    measure("GPT-2, 34M weights", model)
    adapter = peft.LoraConfig(target_modules="all-linear", fan_in_fan_out=True)
    measure("the same with LoRA", peft.get_peft_model(model, adapter))


if __name__ == "__main__":
    main()
