"""Roles on real architectures, and what Muon makes of them."""

import re

import pytest
import torch
import transformers as hf
from torch import nn

import downslope as ds

from support.architectures import BLOCKS, TEXT, gpt2, llama, lora, resnet

# Each model, with patterns for the names of its embeddings, its heads and its norms.
MODELS = {
    "gpt2": (gpt2, "wte|wpe", "wte", "ln_"),
    "llama": (llama, "embed_tokens", "lm_head", "norm"),
    "llama without a head": (lambda: llama(hf.LlamaModel), "embed_tokens", None, "norm"),
    "bert": (
        lambda: hf.BertForPreTraining(hf.BertConfig(**TEXT, **BLOCKS)),
        r"_embeddings",
        "word_embeddings|seq_relationship.weight",
        "LayerNorm",
    ),
    "bert classifier": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(**TEXT, **BLOCKS)),
        r"_embeddings",
        "classifier.weight",
        "LayerNorm",
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **BLOCKS)),
        "cls_token|position_embeddings",
        "classifier.weight",
        "layernorm",
    ),
    "resnet": (resnet, None, r"classifier.1.weight", "normalization"),
    "lora": (lora, "embed_tokens", "lm_head", "norm"),
    "mlp": (
        lambda: nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 2)),
        None,
        "3.weight",
        r"1\.",
    ),
    "one layer": (lambda: nn.Linear(4, 4), None, None, None),
    "lstm": (lambda: nn.LSTM(4, 4), None, None, None),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_roles(name):
    make, *patterns = MODELS[name]
    model = make()
    optimizer = ds.build(model, "muon")
    rows = optimizer.explain().rows
    assert sorted(row.name for row in rows) == sorted(dict(model.named_parameters()))
    for row in rows:
        special = zip(("embedding", "head", "norm", "bias"), (*patterns, "bias"), strict=True)
        roles = [role for role, pattern in special if pattern and re.search(pattern, row.name)]
        assert row.role == (", ".join(roles) or "hidden"), row
        assert row.algorithm == ("adamw" if roles else "muon"), row

    trainable = [param for param in model.parameters() if param.requires_grad]
    for param in trainable:
        param.grad = torch.randn_like(param)
    optimizer.step()
    assert set(optimizer.state) == set(trainable)
