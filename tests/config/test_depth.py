"""`layer_decay`, whose layers are timm's: the stem, each block, and the head."""

import re

import pytest
import torch
import transformers as hf
from torch import nn

import downslope as ds

from support.architectures import BLOCKS, TEXT, gpt2, llama, lora, resnet
from support.routing import held


def block():
    return nn.TransformerEncoderLayer(4, 1, 4)


class Declared(nn.Module):
    """Says what its layers are, as timm's models do."""

    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(2, 2), nn.LayerNorm(2)
        self.b10, self.b9, self.conv = (nn.Linear(2, 2) for _ in range(3))

    def group_matcher(self, coarse=False):
        return {"stem": "^conv", "blocks": [(r"^b(\d+)", None), ("^norm", (99999,))]}


def clip():
    vision = BLOCKS | {"image_size": 8, "patch_size": 4, "num_hidden_layers": 1}
    return hf.CLIPModel(hf.CLIPConfig(text_config=TEXT | BLOCKS, vision_config=vision))


LLAMA = ["embed_tokens", r"layers\.0", r"layers\.1|model\.norm", "lm_head"]
# Each model, with a pattern for the names in each layer. The first that matches counts.
MODELS = {
    "llama": (llama, LLAMA),
    "lora": (lora, LLAMA),
    "compiled": (lambda: torch.compile(llama(), backend="eager"), LLAMA),
    "gpt2, whose head is its embedding": (gpt2, ["wte|wpe", r"h\.0", r"h\.1|ln_f"]),
    "bert": (
        lambda: hf.BertForPreTraining(hf.BertConfig(**TEXT, **BLOCKS)),
        ["embeddings", r"layer\.0", r"layer\.1", "pooler|cls"],
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **BLOCKS)),
        ["embeddings", r"layers?\.0", r"layers?\.1|vit\.layernorm", "classifier"],
    ),
    "opt, which defines its last norm first": (
        lambda: hf.OPTModel(hf.OPTConfig(**TEXT, **BLOCKS, ffn_dim=8)),
        ["embed_", r"layers\.0", r"layers\.1|decoder\.final"],
    ),
    "t5": (
        lambda: hf.T5Model(hf.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1)),
        ["shared", "encoder", "decoder"],
    ),
    "clip, whose towers differ in depth": (
        clip,
        [
            "text_model.embeddings",
            r"text.*layers\.0|vision_model\.(embeddings|pre_)",
            "text_model|vision_model",
            "projection|logit_scale",
        ],
    ),
    "resnet": (resnet, ["embedder", r"stages\.0", r"stages\.1", "classifier"]),
    "blocks in a Sequential": (
        lambda: nn.Sequential(nn.Linear(4, 4), block(), block(), nn.LayerNorm(4), nn.Linear(4, 4)),
        ["^0", "^1", "^[23]", "^4"],
    ),
    "mlp": (
        lambda: nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 2)),
        ["^[01]", "^2", "^3"],
    ),
    "declared": (Declared, ["conv", "b9", "b10|norm", "fc"]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_each_layer_has_a_share_of_the_next_ones_rate(name):
    make, layers = MODELS[name]
    optimizer = ds.SGD(make(), lr=3, layer_decay=0.5)
    assert optimizer.param_groups[0]["lr"] == 3  # Trainers log this one.
    assert len(optimizer.param_groups) == len(layers)
    for param, (rate,) in held(optimizer, "lr").items():
        layer = next(at for at, pattern in enumerate(layers) if re.search(pattern, param))
        assert rate == 3 * 0.5 ** (len(layers) - 1 - layer), param


def test_it_holds_beside_rules_and_a_fallback_and_for_later_groups():
    model = llama()
    rule = {"match": {"role": "norm"}, "lr_scale": 3, "name": "norms"}
    optimizer = ds.Muon(model, lr=8, fallback={"lr": 1}, layer_decay=0.5, groups=[rule])
    model.model.layers[0].mlp.adapter = adapter = nn.Linear(2, 2, bias=False)
    optimizer.add_param_group({"params": adapter, "lr": 16})
    outside = nn.ModuleDict({"outside": nn.Linear(2, 2, bias=False)})
    optimizer.add_param_group({"params": outside})
    found = held(optimizer, "lr", "name")
    assert found["model.layers.0.mlp.up_proj.weight"] == (2, None)
    assert found["model.layers.0.input_layernorm.weight"] == (0.75, "norms.layer_1")
    assert found["model.embed_tokens.weight"] == (0.125, None)
    assert (found["weight"], found["outside.weight"]) == ((4, None), (8, None))
    assert "layer 1 of 3 (layer_decay 0.25)" in optimizer.explain()


@pytest.mark.parametrize(
    ("params", "words"),
    [
        (nn.Linear(2, 2), "no order of layers in Linear"),
        (nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)}), "lr_scale"),
        (nn.Sequential(nn.Linear(2, 2), nn.ReLU()), "no order of layers"),
        (list(Declared().named_parameters()), "needs the model"),
    ],
)
def test_it_is_refused_where_no_depth_shows(params, words):
    with pytest.raises(ds.ConfigError, match=f"layer_decay: .*{words}"):
        ds.SGD(params, layer_decay=0.5)
