"""The Numba loop around every program's body. It is imported only when it must compile."""

from typing import Any

from downslope.backends.cpu.pointers import call_four, claim, integers, native


def compile_skeleton() -> str:
    """All threads of a launch call it with one header, and take chunks until none is left."""

    def skeleton(header: Any) -> None:
        # The header: next chunk; chunk count; the body; the address and row size of the tables
        # of chunks, addresses, arguments and results; and whether to go backward.
        while True:
            which = claim(header, 1)
            if which >= header[1]:
                return
            which = header[1] - 1 - which if header[11] else which
            chunk = header[3] + which * header[4]
            tensor = integers(chunk, 0)[0]
            addresses, arguments = header[5] + tensor * header[6], header[7] + tensor * header[8]
            call_four(header[2], chunk, addresses, arguments, header[9] + which * header[10])

    return native(skeleton)
