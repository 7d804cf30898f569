"""Reads YAML as plain data with the line of each key, refusing what would be huge or ambiguous."""

import re
from typing import Any

import yaml

from downslope.config.text import MOST_BYTES, MOST_DEPTH, TOO_DEEP
from downslope.errors import ConfigError, Path, Problem

Lines = dict[Path, int]
_MERGE = "tag:yaml.org,2002:merge"
_Safe: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_Safe):  # type: ignore[misc]
    """Reads numbers as YAML 1.2 does: 2e-5 is one, 010 is ten, and 1:30 is none."""

    def number(self, node: yaml.ScalarNode) -> Any:
        text = node.value.replace("_", "")
        if re.fullmatch(r"[-+]?\d{1,99}", text):
            return int(text)
        if re.fullmatch(r"[-+]?\.(inf|nan)", text, re.IGNORECASE):
            text = text.replace(".", "")
        try:
            return int(text, 0) if re.match(r"[-+]?0[xbo]", text) else float(text)
        except ValueError:
            return node.value


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)
for _tag in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_scalar)
RESOLVERS = _Loader.yaml_implicit_resolvers


def _refuse(message: str, mark: Any) -> ConfigError:
    return ConfigError([Problem((), message, line=mark.line + 1 if mark else None)])


def _check_size(text: str) -> None:
    """Go through the events, before anything is built, counting each alias as what it repeats."""
    anchors: dict[str, tuple[int, int]] = {}
    open_: list[list[Any]] = []  # Anchor, size before it, and the depth reached inside it.
    size = 0
    for event in yaml.parse(text, _Safe):
        depth = len(open_)
        if isinstance(event, yaml.CollectionStartEvent):
            open_.append([event.anchor, size, 0])
            size, depth = size + 1, depth + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, depth = open_.pop()
            anchors[anchor] = size - before, depth - len(open_)
        elif isinstance(event, yaml.ScalarEvent):
            size += max(1, len(event.value))
            anchors[event.anchor or ""] = max(1, len(event.value)), 0
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _, _ in open_):
                raise _refuse(f"the alias *{event.anchor} contains itself", event.start_mark)
            repeated, height = anchors.get(event.anchor or "", (0, 0))
            size, depth = size + repeated, depth + height
        if open_:
            open_[-1][2] = max(open_[-1][2], depth)
        if depth > MOST_DEPTH:
            raise _refuse(TOO_DEEP, event.start_mark)
        if size > MOST_BYTES:
            raise _refuse("the aliases expand to over 1 MB, which no recipe is", event.start_mark)


def _survey(node: yaml.Node, path: Path, lines: Lines, problems: list[Problem]) -> None:
    if isinstance(node, yaml.SequenceNode):
        for at, item in enumerate(node.value):
            lines[(*path, at)] = item.start_mark.line + 1
            _survey(item, (*path, at), lines, problems)
    elif isinstance(node, yaml.MappingNode):
        seen: dict[str, int] = {}
        for key, value in node.value:
            line, name = key.start_mark.line + 1, str(key.value)
            if key.tag == _MERGE:
                continue
            if name in seen:
                message = f"is a duplicate key, first given on line {seen[name]}; keep one"
                problems.append(Problem((*path, name), message, line=line))
            elif node.flow_style and re.fullmatch(r"\d+([eE][-+]?\d+)?", name) and not value.value:
                message = f"a comma has cut {name!r} off a number; write decimals with a point"
                problems.append(Problem(path, message, line=line))
            seen[name] = lines[(*path, name)] = line
            _survey(value, (*path, name), lines, problems)


def read_yaml(text: str) -> tuple[Any, Lines, list[Problem]]:
    """The data, the line of each path in it, and any ambiguities."""
    lines: Lines = {}
    problems: list[Problem] = []
    try:
        _check_size(text)
        loader = _Loader(text)
        nodes = []
        while loader.check_node():
            nodes.append(loader.get_node())
        nodes = [node for node in nodes if node.value != ""]  # A stray --- makes an empty one.
        if len(nodes) > 1:
            raise _refuse("a second document starts here; keep one", nodes[1].start_mark)
        if not nodes:
            return None, lines, problems
        _survey(nodes[0], (), lines, problems)
        return loader.construct_document(nodes[0]), lines, problems
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        row = text.split("\n")[mark.line : mark.line + 1] if mark else []
        if "nesting depth" in str(problem):  # libyaml can look far ahead of the events.
            raise _refuse(TOO_DEEP, mark) from None
        if row and re.match(r" *\t", row[0]):
            problem = "a tab is used to indent; use spaces"
        elif "constructor for the tag" in str(problem):
            problem = f"{problem}; a recipe holds plain data only"
        raise _refuse(f"this is not valid YAML: {problem}", mark) from None
    except (ValueError, LookupError) as error:  # A value that does not fit its own tag.
        raise _refuse(f"this is not valid YAML: {error}", None) from None
