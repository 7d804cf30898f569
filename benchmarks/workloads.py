"""The parameter shapes that are measured, and the hardware that they are measured on."""

import platform
import re
from pathlib import Path

import torch

_LINEAR = [(1536, 512), (512, 512), (2048, 512), (512, 2048)]
_LAYER = [shape for matrix in _LINEAR for shape in (matrix, matrix[:1])] + 4 * [(512,)]

WORKLOADS = {
    "gpt": [(16384, 512), (1024, 512), *8 * _LAYER, (512,), (512,)],
    "lora": 200 * [(8, 768), (768, 8)],
}


def _resnet50():
    shapes, channels = [(64, 3, 7, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes.append((4 * width, channels, 1, 1))
        for _ in range(blocks):
            shapes += (width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)
            channels = 4 * width
    norms = [shape[:1] for shape in 2 * shapes]
    return [*shapes, *norms, (1000, 2048), (1000,)]


OTHER_SHAPES = {
    "conv": _resnet50(),
    "odd": [(50257, 211), *12 * [(1531, 509), (333, 2047), (9001, 61), (1531,), (333,), (7, 3, 5)]],
}
"""ResNet-50's convolutions, and sizes that are no multiple of a vector or a block."""


def make_params(shapes, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.nn.Parameter((0.02 * torch.randn(shape, generator=generator)).to(device, dtype))
        for shape in shapes
    ]


def hardware():
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"{found[1] if found else platform.processor()}, "
        f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}"
    )


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print_row(*["---"] * len(cells))
