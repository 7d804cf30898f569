"""YAML through ruamel.yaml, set up so that a file means the same in YAML 1.1 and 1.2."""

import re
from collections.abc import Iterator
from io import StringIO
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.resolver import VersionedResolver

from downslope.config.limits import MAX_DEPTH, MAX_SIZE, TOO_DEEP
from downslope.errors import ConfigError, Path, Problem

Lines = dict[Path, int]
_TAG = "tag:yaml.org,2002:"
_YAML_1_1 = VersionedResolver((1, 1))
_NO_NUMBER = re.compile(r"[-+\d.]+_[\d_.]*[eE].*|[-+.]+_.*")  # Such as a folder named 0612_1e-4.


class _Resolver(VersionedResolver):
    """YAML 1.2, with 1.1's yes, no, on and off. Where else they differ, a value stays text."""

    processing_version = (1, 2)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        older = _YAML_1_1.resolve(kind, value, implicit)
        if older == f"{_TAG}bool" and len(value) > 1:
            return older
        is_text = tag != older or tag == f"{_TAG}timestamp" or _NO_NUMBER.fullmatch(value or "")
        return self.DEFAULT_SCALAR_TAG if is_text else tag


class _Constructor(SafeConstructor):
    def check_mapping_key(self, *_: Any, **__: Any) -> bool:
        """ruamel.yaml's check stops at the first duplicate, and misses those beside a `<<`."""
        return True


def _error(message: str, mark: Any) -> ConfigError:
    return ConfigError([Problem((), message, line=mark.line + 1 if mark else None)])


def _name(key: Any) -> str:
    """A key as a step of a path. One that is a list or a mapping goes by its place."""
    return str(key.value) if isinstance(key, ScalarNode) else f"?{key.start_mark.index}"


def _nodes(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every node with its path, as often as aliases repeat it."""
    yield path, node
    if isinstance(node, ScalarNode):
        return
    if len(path) >= MAX_DEPTH:
        raise _error(f"{TOO_DEEP}, and that no alias contains itself", node.start_mark)
    for at, item in enumerate(node.value):
        if isinstance(node, MappingNode):
            yield from _nodes(item[0], (*path, _name(item[0])))
            yield from _nodes(item[1], (*path, _name(item[0])))
        else:
            yield from _nodes(item, (*path, at))


def _locate(root: Any) -> tuple[Lines, list[Problem]]:
    """The line of each path, and the keys that are given twice or are half of a number."""
    lines: Lines = {}
    problems, size = [], 0
    for path, node in _nodes(root):
        if (size := size + max(4, len(node.value))) > 2 * MAX_SIZE:
            raise _error("the aliases expand to over 1 MB, too large for a recipe", node.start_mark)
        lines.setdefault(path, node.start_mark.line + 1)
        seen: dict[str, int] = {}
        for key, value in node.value if isinstance(node, MappingNode) else ():
            line, name = key.start_mark.line + 1, _name(key)
            if name in seen:
                message = f"is a duplicate key, first given on line {seen[name]}; keep one"
                problems.append(Problem((*path, name), message, line=line))
            elif node.flow_style and re.fullmatch(r"\d+([eE][-+]?\d+)?", name) and not value.value:
                message = f"a comma has cut {name!r} off a number; write decimals with a point"
                problems.append(Problem(path, message, line=line))
            seen[name] = lines[(*path, name)] = line
    return lines, problems


def read_yaml(text: str) -> tuple[Any, Lines, list[Problem]]:
    """The data, the line of each path in it, and any ambiguities."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.Constructor = _Resolver, _Constructor
    try:
        documents = [node for node in yaml.compose_all(text) if node.value != ""]  # A stray ---.
        if not documents:
            return None, {}, []
        if len(documents) == 1:
            lines, problems = _locate(documents[0])
            return yaml.constructor.construct_document(documents[0]), lines, problems
    except ConfigError:
        raise
    # The others come from a value that does not fit its own tag, or a %YAML line.
    except (YAMLError, ValueError, LookupError, TypeError, AssertionError) as error:
        problem = str(getattr(error, "problem", None) or error)
        if r"'\t'" in problem:
            problem = "a tab is used to indent or in an unquoted value; use spaces or quotes"
        elif "constructor for the tag" in problem:
            problem += "; a recipe holds plain data only"
        mark = getattr(error, "problem_mark", None)
        raise _error(f"this is not valid YAML: {problem}", mark) from None
    raise _error("a second document starts here; keep one", documents[1].start_mark)


def dump_yaml(data: Any) -> str:
    """Text that readers of either version take alike, since it is quoted as 1.1 needs it."""
    yaml, text = YAML(typ="safe", pure=True), StringIO()
    yaml.version, yaml.default_flow_style, yaml.allow_unicode = (1, 1), False, False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(data, text)
    return text.getvalue().removeprefix("%YAML 1.1\n---\n")
