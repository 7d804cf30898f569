"""The package has no import cycle, and keeps to the layers in pyproject.toml."""

import ast
import copy
import graphlib
import tomllib

import grimp
import pytest

from support.helpers import ROOT

CONFIG = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["downslope"]["imports"]
LAYERS = {f"downslope.{name}": at for at, names in enumerate(CONFIG["layers"]) for name in names}


@pytest.fixture(scope="module")
def graph():
    """grimp sees imports in functions and under TYPE_CHECKING. Those by name are added here."""
    graph = grimp.build_graph("downslope", cache_dir=None)
    for path in (ROOT / "src/downslope").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
        for name in imported_by_name(path.read_text("utf-8")):
            if name in graph.modules:
                graph.add_import(importer=module.removesuffix(".__init__"), imported=name)
    graph.remove_import(importer="downslope", imported="downslope")  # Its stub, which is no module.
    return graph


def imported_by_name(source):
    for node in ast.walk(ast.parse(source)) if "import_module" in source else ():
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield getattr(node.args[0], "value", None)


def part_of(module):
    """The entry of the layers that a module belongs to."""
    module = "downslope.__init__" if module == "downslope" else module
    parts = [part for part in LAYERS if f"{module}.".startswith(f"{part}.")]
    assert parts, f"add {module} to the layers in pyproject.toml"
    return max(parts, key=len)


def check(graph):
    modules = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    parts = {part_of(name): set() for name in modules}
    for name, imports in modules.items():
        parts[part_of(name)] |= set(map(part_of, imports)) - {part_of(name)}
        above = [it for it in imports if LAYERS[part_of(it)] > LAYERS[part_of(name)]]
        assert not above, f"{name} imports from a higher layer"
    for dependencies in (modules, parts):
        graphlib.TopologicalSorter(dependencies).prepare()


def test_imports_keep_to_the_layers_and_have_no_cycle(graph):
    check(graph)


@pytest.mark.parametrize(
    ("importer", "imported", "error", "words"),
    [
        ("errors", "tools.reference", AssertionError, "higher layer"),
        ("config.matching", "config.recipe", graphlib.CycleError, "config.matching"),
        ("tools.reference", "choosing", graphlib.CycleError, "downslope.choosing"),
        ("newcomer", "errors", AssertionError, "add downslope.newcomer"),
    ],
)
def test_a_wrong_import_is_found(graph, importer, imported, error, words):
    graph = copy.deepcopy(graph)
    graph.add_import(importer=f"downslope.{importer}", imported=f"downslope.{imported}")
    with pytest.raises(error, match=words):
        check(graph)


def test_an_import_by_name_is_seen():
    source = "def late():\n    importlib.import_module('downslope.tools')"
    assert list(imported_by_name(source)) == ["downslope.tools"]
