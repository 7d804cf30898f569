"""Lets the parsers read layout that has tabs, or the odd spaces of text pasted from a web page."""

import re

_SPACES, _INVISIBLE = "\t\u00a0\u2007\u2009\u202f\u3000", "\ufeff\u200b\x1a"
_AS_SPACES = str.maketrans(_SPACES, " " * len(_SPACES), _INVISIBLE)
_GAP = f" {_SPACES}{_INVISIBLE}"
_LAYOUT_OR_VALUE = re.compile(
    rf"""(?P<quoted> "(?:\\.|[^"\\\n])*+" | '[^'\n]*+' )
    | ^(?![ ]*\t) [{_GAP}-]*+                             # An indent, which cannot be a tab,
      (?: \w+:[{_GAP}]++                                  # and a key with an unquoted value.
        (?P<plain> (?!["'\[{{\#&!]) (?: [^{_GAP}\n] | [{_GAP}]++(?!\#|$) )*+ ) )?
    | (?<=[:=]) [{_GAP}]++
    | (?<=[,\[{{]) [{_GAP}]++ (?=.*?[\]}}])
    | (?<![{_GAP}]) [{_GAP}]++ (?=[\#:=\]}}]|$)""",
    re.VERBOSE | re.MULTILINE,
)


def with_plain_layout(text: str) -> str:
    """The text with ordinary spaces around its keys and values. The values stay as typed."""

    def plain(found: re.Match[str]) -> str:
        value = found["quoted"] or found["plain"] or ""
        return found[0].removesuffix(value).translate(_AS_SPACES) + value

    return _LAYOUT_OR_VALUE.sub(plain, text)
