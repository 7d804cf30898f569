"""The public surface as short facts, such as `step(closure=None)`, listed by their owner.

`python -m support.surface` prints it in the form of tests/data/release_surface.txt.
"""

import ast
import dis
import inspect
import json
import operator
import pkgutil
import runpy
import textwrap
from collections import defaultdict
from typing import get_args, get_type_hints
from unittest import mock

import click

import downslope as ds
from downslope import rules

DOCUMENTED = [
    "integrations.transformers.Trainer",
    "integrations.lightning.configure",
    "integrations.accelerate.prepare",
    "engine.outcome.StepInfo",
    "memory.Memory",
    "explanation.Explanation",
    "choosing.comparison.Comparison",
    "choosing.range_test.RangeTest",
]
LITERALS = (bool, int, float, str, tuple, dict, type(None))


def public_objects():
    found = {name: getattr(ds, name) for name in ds.__all__ if hasattr(ds, name)}
    found |= {f"rules.{name}": getattr(rules, name) for name in rules.__all__}
    found |= {path: pkgutil.resolve_name(f"downslope.{path}") for path in DOCUMENTED}
    # These have no public path, but their instances are handed out.
    found["(a row of explain())"] = get_args(get_type_hints(found[DOCUMENTED[5]])["rows"])[0]
    found["(a ConfigError's problem)"] = type(ds.ConfigError.at("key", "message").problems[0])
    return found


def _is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("downslope")


def _literal(value):
    is_plain = isinstance(value, LITERALS) and "<" not in repr(value)
    return repr(value) if is_plain else "..."


class _Text(str):
    __repr__ = str.__str__


def _call_facts(name, function):
    """The signature without annotations, and each keyword that `**kwargs: Unpack[...]` hides."""
    arguments = []
    for argument in inspect.signature(function).parameters.values():
        if argument.kind is argument.VAR_KEYWORD:
            for keywords in get_args(argument.annotation):
                yield from (f"**{key}" for key in getattr(keywords, "__optional_keys__", ()))
        if argument.default is not argument.empty:
            argument = argument.replace(default=_Text(_literal(argument.default)))
        if argument.name != "self":
            arguments.append(argument.replace(annotation=argument.empty))
    yield f"{name}{inspect.Signature(arguments)}"


def _is_public(name):
    operators = map(vars(operator).get, (name, name.replace("__r", "__", 1)))
    is_operator = name[0] == "_" and name != "__eq__" and any(map(inspect.isbuiltin, operators))
    return is_operator or not name.startswith(("_", "model_"))


def _class_facts(kind, bases):
    """The constructor, and the members that come from `bases`."""
    if any(_is_ours(base) and {"__init__", "__new__"} & vars(base).keys() for base in bases):
        is_protocol = getattr(kind, "_is_protocol", False)
        yield from () if is_protocol else _call_facts("", kind)
    yield from (f"is a {base.__name__}" for base in kind.__mro__[1:-1] if not _is_ours(base))
    for base in bases:
        yield from filter(_is_public, inspect.get_annotations(base))
        if code := getattr(vars(base).get("__init__"), "__code__", None):
            stored = (it.argval for it in dis.get_instructions(code) if it.opname == "STORE_ATTR")
            yield from filter(_is_public, stored)
        for name in filter(_is_public, vars(base)):
            member = getattr(kind, name, None)
            if (inspect.isfunction(member) or inspect.ismethod(member)) and name[0] != "_":
                yield from _call_facts(name, member)
            elif isinstance(member, LITERALS) and name in dir(kind) and name[0] != "_":
                yield f"{name} = {_literal(member)}"
            else:
                yield name


def _names(inherited):
    objects, found = public_objects(), {}
    classes = {thing: name for name, thing in objects.items() if isinstance(thing, type)}
    for name, thing in objects.items():
        facts = found[name] = {"exists"}
        if inspect.isfunction(thing):
            facts.update(_call_facts("", thing))
        elif isinstance(thing, type):
            parents = [base for base in thing.__mro__[1:] if base in classes]
            covered = {base for parent in parents for base in parent.__mro__}
            own = [b for b in thing.__mro__ if _is_ours(b) and b not in covered]
            facts.update(_class_facts(thing, thing.__mro__[:-1] if inherited else own))
            facts.update(f"extends {classes[base]}" for base in parents)
    return found


def _commands():
    with mock.patch.object(click.Command, "main"):
        main = runpy.run_module("downslope")["main"]
    found = {}
    for name, command in {"": main, **main.commands}.items():
        context = click.Context(command, **main.context_settings)
        options = [param.to_info_dict() for param in command.get_params(context)]
        needed = [it for it in options if it["required"] or it["param_type_name"] == "argument"]
        takes = " ".join(it["name"].upper() + "..." * (it["nargs"] < 0) for it in needed)
        facts = found[f"$ downslope {name}".strip()] = {f"takes {takes or 'no argument'}"}
        for option in (it for it in options if it not in needed):
            value = "" if option["is_flag"] else f"={_literal(option['default'])}"
            facts.update(flag + value for flag in option["opts"] + option["secondary_opts"])
            facts.update(f"{option['opts'][-1]} {it}" for it in option["type"].get("choices", ()))
    return found


def _recipe_keys():
    schema, found = ds.json_schema(), defaultdict(set)
    definitions = schema["$defs"]

    def forms(node):
        if isinstance(node, dict):
            yield node
            for inner in [*node.get("anyOf", ()), *node.get("allOf", ()), node.get("items")]:
                yield from forms(inner)
            name = node.get("$ref", "").rpartition("/")[2]
            if name not in ("optimizer", "override", "schedule"):  # Each type is listed apart.
                yield from forms(definitions.get(name))

    def walk(owner, node, path=""):
        for key, option in (
            it for form in forms(node) for it in form.get("properties", {}).items()
        ):
            found[owner].add(path + key)
            for form in forms(option):
                if "default" in form:
                    found[owner].add(f"{path}{key} = {json.dumps(form['default'])}")
                words = [*form.get("enum", ()), form.get("const")]
                found[owner].update(f"{path}{key} may be {it}" for it in words if type(it) is str)
            walk(owner, option, f"{path}{key}.")

    walk("recipe", schema)
    for name in definitions:
        if name.startswith(("optimizer.", "schedule.")):
            walk(name, definitions[name])
    return found


def surface(inherited=True):
    """Without `inherited`, a class leaves out what a public or a foreign base gives it."""
    from downslope.config.presets import summaries

    presets = {it: {json.dumps(ds.Recipe.load(it).to_dict(), sort_keys=True)} for it in summaries()}
    return _names(inherited) | _commands() | presets | _recipe_keys()


def _parsed(call):
    """Positional and keyword arguments as (name, default), and whether it takes * and **."""
    found = ast.parse(f"def f{call[call.index('(') :]}: ...").body[0].args
    names = [it.arg for it in found.posonlyargs + found.args]
    defaults = [None] * (len(names) - len(found.defaults)) + found.defaults
    defaults = [it and ast.unparse(it) for it in defaults + found.kw_defaults]
    pairs = list(zip(names + [it.arg for it in found.kwonlyargs], defaults, strict=True))
    only = len(found.posonlyargs)
    return pairs[: len(names)], pairs[only:], bool(found.vararg), bool(found.kwarg)


def _accepts(new, old):
    """Whether every call that suited the signature `old` means the same to `new`."""
    if "(" not in old or new.partition("(")[:2] != old.partition("(")[:2] or " = " in old + new:
        return False
    (positional, keywords, *stars), (was_positional, was_keywords, *had) = map(_parsed, (new, old))
    required = {name for name, default in was_positional + was_keywords if default is None}
    positional, keywords = (  # Every old call gave these, so a new default changes none.
        [(name, None if name in required else default) for name, default in pairs]
        for pairs in (positional, keywords)
    )
    added = {*positional, *keywords} - {*was_positional, *was_keywords}
    return (
        positional[: len(was_positional)] == was_positional
        and set(was_keywords) <= set(keywords)
        and all(default is not None for _, default in added)
        and all(map(operator.ge, stars, had))
    )


def broken(recorded, current):
    """Each recorded fact that no longer holds, also of the classes that extend its owner."""
    lost = []
    for owner, facts in recorded.items():
        parents = [recorded[fact.split()[1]] for fact in facts if fact.startswith("extends ")]
        now = current.get(owner, set())
        now = now | {fact.partition(" = ")[0] for fact in now}
        inherited = {fact for parent in parents for fact in parent if not fact.startswith("(")}
        for fact in sorted((facts | inherited) - now):
            if not any(_accepts(new, fact) for new in now):
                lost.append(f"{owner}: {fact}")
    return lost


def dumps(facts_by_owner):
    """Paragraphs of an owner and, indented, its facts. Those of many owners are listed once."""
    owners, paragraphs = defaultdict(list), defaultdict(list)
    for owner, facts in facts_by_owner.items():
        for fact in sorted(facts - {fact.partition(" = ")[0] for fact in facts if " = " in fact}):
            owners[fact].append(owner)
    for fact, names in owners.items():
        for group in [tuple(names)] if len(names) > 10 else zip(names, strict=True):
            paragraphs[group].append(fact)

    def lines(items, indent):
        text = "; ".join(item.replace(" ", "\0") for item in items)
        options = {"break_long_words": False, "break_on_hyphens": False}
        return textwrap.indent(textwrap.fill(text, 96, **options), indent).replace("\0", " ")

    return "\n\n".join(f"{lines(a, '')}\n{lines(b, '    ')}" for a, b in paragraphs.items())


def loads(text):
    found = defaultdict(set)
    for paragraph in text.strip().split("\n\n"):
        head, _, body = paragraph.partition("\n    ")
        owners, facts = (" ".join(part.split()).split("; ") for part in (head, body))
        for owner in owners:
            found[owner].update(facts)
    return dict(found)


if __name__ == "__main__":
    print(dumps(surface(inherited=False)))
