"""What to say about a class of another library that the package lacks."""

from collections.abc import Iterable

from downslope.compat.names import why_lacking
from downslope.errors import did_you_mean

_LAMB = "has another update formula than ours. Use LAMB, with any state_bits, and tune lr again"
UNLIKE = {
    "LAMB8bit": _LAMB,
    "LAMB32bit": _LAMB,
    "LARS8bit": "is SGD8bit on large tensors. Use that, or LARS with state_bits=8",
}
"""Classes of bitsandbytes whose names would promise steps that ours do not take."""


def hint(name: str, public: Iterable[str]) -> str:
    """The end of the message about a name that the package lacks."""
    if name in UNLIKE:
        return f". bitsandbytes' {name} {UNLIKE[name]}"
    if reason := why_lacking(name):
        return f". {reason}"
    return did_you_mean(name, public, cutoff=0.6)
