"""A small transformer that predicts the next byte of Python's own standard library."""

import sysconfig
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from downslope.tools.compare.task import Task

CONTEXT, WIDTH, HEADS, LAYERS = 64, 128, 4, 2


def load_text() -> list[Tensor]:
    """Training and held-out bytes. Every tenth file is held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    parts = [file for at, file in enumerate(files) if at % 10], files[::10]
    texts = (bytearray(b"".join(file.read_bytes() for file in part)) for part in parts)
    return [torch.frombuffer(text, dtype=torch.uint8) for text in texts]


def batches(text: Tensor, size: int, seed: int) -> Iterator[Tensor]:
    """Endless random windows, each one byte longer than the context."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        starts = torch.randint(len(text) - CONTEXT, (size, 1), generator=generator)
        yield text[starts + torch.arange(CONTEXT + 1)].long()


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        output: Tensor = x + self.down(F.gelu(self.up(self.norm2(x))))
        return output


class Transformer(nn.Module):
    """Called on a batch of windows, it returns the mean loss in nats per byte."""

    def __init__(self, width: int = WIDTH) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256, bias=False)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, windows: Tensor) -> Tensor:
        x = self.blocks(self.tokens(windows[:, :-1]) + self.positions.weight)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), windows[:, 1:].flatten())


def text_task(
    batch_size: int = 16, texts: Sequence[Tensor] | None = None, width: int = WIDTH
) -> Task:
    """The built-in task, or its model at another width or on other training and held-out bytes."""
    text, held_out = texts or load_text()
    return Task(
        partial(Transformer, width),
        lambda seed: batches(text, batch_size, seed + 1),
        lambda model, windows: model(windows),
        list(islice(batches(held_out, 64, seed=0), 16)),
    )
