"""Classes under other libraries' names, and the arguments of every class's reference."""

import inspect
import pickle
import pydoc

import pytest
import torch

import downslope as ds
from downslope.algorithms.other_names import other_names
from downslope.algorithms.registry import BUILT_IN

from support.helpers import assert_equal, clones, make_params, train

ALIASES = [alias for it in BUILT_IN.values() for alias in other_names(it).classes]
REPLACED = [
    *((alias.name, alias.replaces) for alias in ALIASES),
    *((type(it).__name__, it.replaces) for it in BUILT_IN.values() if "replaces" in vars(type(it))),
    ("Adam8bit", "torchao.optim.Adam8bit"),
    ("AdamW8bit", "torchao.optim.AdamW8bit"),
]
OWN_DEFAULTS = ("foreach", "block_size", "bf16_stochastic_round")
UNSET = ("adamw_lr", "adamw_betas", "adamw_wd", "adamw_eps", "shampoo_beta")
"""These follow another option unless they are given."""
WITHOUT_DEFAULT = {("CAME", "lr"), ("StableAdamW", "lr")}
"""The reference demands these."""


def located(path):
    if path.startswith(("heavyball", "torchao", "timm")):
        pytest.importorskip(path.partition(".")[0])
    module, _, name = path.rpartition(".")
    return getattr(pydoc.locate(module), name)


def needed(kind):
    is_required = inspect.signature(kind).parameters["lr"].default is inspect.Parameter.empty
    return {"lr": 0.01, "momentum": 0.9} if is_required else {}


@pytest.mark.filterwarnings("ignore:block_size=128", "ignore::DeprecationWarning")
@pytest.mark.parametrize(("name", "path"), REPLACED, ids=[path for _, path in REPLACED])
def test_a_class_has_its_references_arguments_order_and_defaults(name, path):
    kind, params = getattr(ds, name), make_params([(3, 3)])
    ours, theirs = (inspect.signature(it).parameters for it in (kind, located(path)))
    positional = [
        [key for key, it in each.items() if it.kind is it.POSITIONAL_OR_KEYWORD]
        for each in (ours, theirs)
    ]
    assert positional[0][: len(positional[1])] == positional[1]
    # HeavyBall marks some defaults with a bare object.
    theirs = {
        k: it for k, it in theirs.items() if type(it.default) is not object and k not in UNSET
    }
    for key in (ours.keys() & theirs.keys()).difference(OWN_DEFAULTS):
        assert ours[key].default == theirs[key].default or (name, key) in WITHOUT_DEFAULT, key
    defaults = {key: it.default for key, it in theirs.items() if it.default is not it.empty}
    defaults = {key: it for key, it in defaults.items() if (name, key) not in WITHOUT_DEFAULT}
    defaults.pop("bf16_stochastic_round", None)
    optimizer = kind(params, **defaults | needed(kind))
    assert optimizer.defaults == kind(params, **needed(kind)).defaults
    assert type(pickle.loads(pickle.dumps(optimizer))) is kind


def test_every_class_of_bitsandbytes_is_served_or_refused_by_name():
    names = {name for name in vars(located("bitsandbytes.optim")) if name[0].isupper()}
    lacking = {name for name in names if not hasattr(ds, name)}
    lacking -= {"GlobalOptimManager", "PytorchLARS"}
    assert lacking
    for name in lacking:
        with pytest.raises(AttributeError, match=r"bitsandbytes. LA.*\. Use "):
            getattr(ds, name)


@pytest.mark.filterwarnings("ignore:Adam8bit decays")
@pytest.mark.parametrize("alias", ALIASES, ids=lambda alias: alias.name)
def test_a_name_says_the_storage(alias):
    kind = getattr(ds, alias.name)
    groups = kind(make_params(), **needed(kind)).param_groups
    bits = next((it for it in (4, 8) if alias.name.endswith(f"{it}bit")), 32)
    for group in groups:
        assert (group["state_bits"], group["paged"]) == (bits, alias.name.startswith("Paged"))


def moves(kind, **options):
    """How far five steps take a tensor that is quantized, and one that is too small for that."""
    start = make_params([(64, 128), (9,)])
    params = clones(start)
    optimizer = kind(params, **needed(kind) | options)
    getattr(optimizer, "train", list)()
    return [last - first for last, first in zip(train(optimizer, params, 5), start, strict=True)]


def error(move, expected):
    return (move - expected).norm() / expected.norm()


def errors(name, path, **options):
    return list(map(error, moves(getattr(ds, name), **options), moves(located(path), **options)))


@pytest.mark.filterwarnings("ignore:Adam8bit decays", "ignore:Paged optimizers")
@pytest.mark.parametrize(
    "alias",
    [
        pytest.param(it, id=it.name, marks=[pytest.mark.full] * ("32bit" not in it.name))
        for it in ALIASES
        if it.replaces.startswith("bitsandbytes")
    ],
)
def test_steps_are_those_of_bitsandbytes(alias):
    # Its AdEMAMix32bit has no room for the slow momentum, and fails.
    large, small = errors(alias.name, alias.replaces.replace("Mix32bit", "Mix"), weight_decay=0.1)
    assert large < (0.1 if "8bit" in alias.name else 1e-3)
    assert small < 1e-3


def test_steps_are_those_of_schedulefree():
    assert max(errors("AdamWScheduleFree", "schedulefree.AdamWScheduleFree", warmup_steps=3)) < 1e-3


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["Adam4bit", "AdamW4bit", "AdamW8bit"])
def test_steps_are_those_of_torchao_and_no_further_from_float32(name):
    kinds = getattr(ds, name), located(f"torchao.optim.{name}"), getattr(torch.optim, name[:-4])
    with torch.compiler.set_stance("force_eager"):
        ours, theirs, exact = (moves(kind, weight_decay=0.5) for kind in kinds)
    assert error(ours[0], exact[0]) <= error(theirs[0], exact[0])
    assert error(ours[1], theirs[1]) < 1e-3


@pytest.mark.parametrize(
    ("name", "arguments", "meant"),
    [
        ("AdamW8bit", {"min_8bit_size": 16}, {"min_quantized_size": 16, "state_bits": 8}),
        ("AdamW8bit", {"optim_bits": 8, "is_paged": True}, {"state_bits": 8, "paged": True}),
        ("AdamW8bit", {"percentile_clipping": 5, "block_wise": True}, {"percentile_clipping": 5}),
        ("PagedLion", {"optim_bits": 8}, {"state_bits": 8, "paged": True}),
        ("PagedAdamW", {"state_bits": 4}, {"state_bits": 4, "paged": True}),
        ("AdamW4bit", {"bf16_stochastic_round": False}, {"rounding": "nearest"}),
        ("AdamW4bit", {"bf16_stochastic_round": True}, {"rounding": None}),
        ("Adam8bit", {"weight_decay": 1, "decoupled_weight_decay": False}, {"weight_decay": 1}),
        ("Prodigy", {"fsdp_in_use": False, "slice_p": 3}, {"slice_p": 3}),
        ("Lion", {"use_triton": True}, {"type": "lion"}),
        ("SOAP", {"data_format": "channels_first", "correct_bias": False}, {"correct_bias": False}),
    ],
)
def test_an_argument_is_used(name, arguments, meant):
    optimizer = getattr(ds, name)(make_params(), **arguments)
    assert meant.items() <= optimizer.param_groups[0].items()
    assert ds.Recipe.load(optimizer.recipe.to_dict()) == optimizer.recipe


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("AdamW8bit", {"args": object()}, "args: .*`groups`"),
        ("AdamW8bit", {"block_wise": False}, "block_wise: .*leave it out"),
        ("AdamW8bit", {"min_8bit_size": -1}, "min_8bit_size: got -1"),
        ("AdamW8bit", {"min_8bit_size": 1, "min_quantized_size": 2}, "give only one"),
        ("AdamW8bit", {"state_bits": 4}, "adamw_8bit means 8"),
        ("AdamW32bit", {"optim_bits": 8}, "optim_bits: .*adamw_32bit means 32"),
        ("AdamW4bit", {"bf16_stochastic_round": "no"}, "expected true or false"),
        ("Prodigy", {"fsdp_in_use": True}, "fsdp_in_use: .*partition"),
        ("Lion", {"decoupled_weight_decay": True}, "divide weight_decay"),
        ("SOAP", {"data_format": "channels_last"}, "data_format: "),
    ],
)
def test_an_argument_is_refused(name, arguments, words):
    with pytest.raises(ds.ConfigError, match=words):
        getattr(ds, name)(make_params(), **arguments)


def test_what_differs_from_a_reference_is_warned_about():
    with pytest.warns(UserWarning, match="block_size=128 is not used") as first:
        ds.AdamW4bit(make_params(), block_size=128)
    with pytest.warns(UserWarning, match="torchao's.*decoupled_weight_decay") as second:
        ds.Adam8bit([{"params": make_params(), "weight_decay": 0.1}])
    assert first[0].filename == second[0].filename == __file__


def test_an_alias_and_its_type_share_checkpoints():
    params = make_params([(64, 64)])
    ours = ds.AdamW8bit(params)
    other = ds.build(clones(train(ours, params, 2)), "adamw_bnb_8bit")
    other.load_state_dict(ours.state_dict())
    assert_equal(other.state_dict()["state"], ours.state_dict()["state"])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("AdamW8Bit", "Did you mean 'AdamW8bit'"),
        ("adamw", "Did you mean 'AdamW'"),
        ("_AdamW", "Did you mean 'AdamW'"),
        ("biuld", "Did you mean 'build'"),
        ("AdamWFp8", "lacks float8 state"),
        ("__wrapped__", "'__wrapped__'$"),
    ],
)
def test_an_unknown_attribute_suggests_the_nearest(name, words):
    with pytest.raises(AttributeError, match=words):
        getattr(ds, name)
