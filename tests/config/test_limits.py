"""Content that is too large for a recipe is refused."""

import pytest

import downslope as ds


@pytest.mark.parametrize("key", ["lr", "min_quantized_size", "unknown"])
@pytest.mark.parametrize(
    ("suffix", "form"), [("toml", 'type = "sgd"\n{} = '), ("yaml", "type: sgd\n{}: ")]
)
def test_a_hexadecimal_number_of_5000_digits(suffix, form, key, load):
    with pytest.raises(ds.ConfigError, match=f":2: {key}: .*600 digits"):
        load(form.format(key) + "0x" + "f" * 5000, suffix)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}]\n" for i in range(1, 40))


@pytest.mark.parametrize(
    ("suffix", "content", "words"),
    [
        ("yaml", "#" * (2**20 + 1), "over 1 MB"),
        ("yaml", LAUGHS, "aliases expand"),
        ("yaml", CHAIN, "32 deep"),
        ("yaml", "a: &a [*a]", "contains itself"),
        *(
            (suffix, depth * "[" + depth * "]", "32 deep")
            for suffix in ("yaml", "json")
            for depth in (33, 100_000)
        ),
        ("toml", "a = " + 100_000 * "[", "32 deep"),
        ("toml", 100_000 * "a." + "a = 1", "32 deep"),
    ],
    ids=lambda _: "",
)
def test_a_file_that_is_no_recipes_size(suffix, content, words, load):
    with pytest.raises(ds.ConfigError, match=words):
        load(content, suffix)


def test_a_mapping_that_contains_itself():
    block = {"type": "muon"}
    block["fallback"] = block
    with pytest.raises(ds.ConfigError, match="32 deep"):
        ds.Recipe.load(block)


def test_a_starting_value_must_fit_float32():
    with pytest.raises(ds.ConfigError, match="initial_accumulator_value"):
        ds.Recipe.load({"type": "adagrad", "initial_accumulator_value": 1e39})
