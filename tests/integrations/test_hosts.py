"""A model under torch.compile, and an OmegaConf mapping as the recipe."""

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch.core.optimizer import LightningOptimizer
from omegaconf import OmegaConf

import downslope as ds

from support.helpers import assert_equal, make_params, train
from support.trainers import FREE, Net, loader


def test_a_compiled_model_trains_as_the_plain_one_and_shares_its_checkpoints():
    recipe = {"optimizer": "muon", "groups": [{"match": {"name": "layers.2.*"}, "optimizer": FREE}]}
    models = Net(), torch.compile(Net(), backend="aot_eager")
    optimizers = [ds.build(model, recipe) for model in models]
    for batch in loader():
        for model, optimizer in zip(models, optimizers, strict=True):
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
        optimizers[1].load_state_dict(optimizers[0].state_dict())
    torch.testing.assert_close(*(list(model.parameters()) for model in models))


def test_omegaconf_mappings_are_recipes():
    groups = [{"match": {"ndim": 1}, "optimizer": {"betas": [0.5, 0.6]}}]
    plain = {"optimizer": {"type": "adamw", "lr": 0.25, "betas": [0.8, 0.9]}, "groups": groups}
    config = OmegaConf.create({"rate": 0.25, "recipe": plain})
    config.recipe.optimizer.lr = "${rate}"
    for source in (config.recipe, dict(config.recipe)):
        assert ds.Recipe.load(source) == ds.Recipe.load(plain)
    params = make_params()
    optimizer = ds.AdamW(
        params, betas=config.recipe.optimizer.betas, clip=OmegaConf.create({"value": 1})
    )
    train(optimizer, params, 1)
    assert (optimizer.param_groups[0]["betas"], optimizer.recipe.clip.value) == ((0.8, 0.9), 1)
    for broken in ("???", "${nothing}"):
        config.recipe.optimizer.lr = broken
        with pytest.raises(ds.ConfigError, match=r"recipe\.optimizer\.lr"):
            ds.Recipe.load(config.recipe)


@pytest.mark.parametrize(
    "wrap", [LightningOptimizer, lambda it: Fabric(accelerator="cpu").setup_optimizers(it)]
)
def test_lightnings_wrappers_reach_the_optimizer(wrap):
    params, late = make_params(), make_params([(5,)])
    optimizer = ds.AdamW(params, ema=0.9, gradients="release")
    wrapper = wrap(optimizer)
    train(optimizer, params, 2)
    assert wrapper.state is optimizer.state
    with wrapper.eval_weights():
        assert_equal(params, list(optimizer.ema_weights().values()))
    wrapper.add_param_group({"params": late, "lr": 0.5})
    wrapper.load_state_dict(wrapper.state_dict())
    late[0].sum().backward()
    assert optimizer.state[late[0]]["step"] == 1  # It has its hook.
    optimizer.step()
    optimizer.param_groups[1]["lr"] = 0.1
    assert optimizer.state_dict()["param_groups"][1]["started_with"] == {"lr": 0.5}
