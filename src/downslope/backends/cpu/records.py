"""The records of int64 words through which Python and the native routines of a launch talk."""

from __future__ import annotations

from enum import IntEnum, auto
from typing import TYPE_CHECKING, Any

from downslope.ir.graph import BLOCK

if TYPE_CHECKING:
    from downslope.backends.cpu.words import Word

TILE = 2048
"""Elements whose row and column values lie on the stack at a time."""
MARGIN = 32
"""Values past a tile or an accumulator that a whole vector may touch."""


class _Fields(IntEnum):
    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[Any]) -> int:
        return count


class Spec(_Fields):
    """What all launches of a kernel share."""

    BODY = auto()
    """`body(frame, start, stop)` runs the program on a range of one tensor's elements."""
    WALK = auto()
    """What a chunk is handed to, in the same way: the body, or a routine that calls it."""
    THREAD_NUMBER = auto()
    """A C function that gives the calling thread's place in its team, or 0."""
    BUFFERS = auto()
    ARGUMENTS = auto()
    REDUCTIONS = auto()
    BLOCKED = auto()
    INDEXED = auto()
    ROW_SUMS = auto()
    COLUMN_SUMS = auto()
    TILE_BYTES = auto()
    """The size of all operands' tiles."""
    OPERANDS = auto()
    """The number of `Operand` records, which come after a word for each reduction."""
    IS_PEAK = auto()


class Operand(_Fields):
    """A buffer that is not simply addressed by element: a row, column or indexed one."""

    BUFFER = auto()
    ITEM_SIZE = auto()
    IS_COLUMN = auto()
    IS_SUM = auto()
    ROUTINE = auto()
    """What spreads its values over a tile, or adds a tile to its sums."""
    TILE_OFFSET = auto()


class Launch(_Fields):
    """The start of a launch's workspace. Python fills the fields from `SPEC` on."""

    CHUNKS = auto()
    CHUNK_COUNT = auto()
    TASKS = auto()
    """The first chunk of each task, and the end. A task is what a thread takes at a time."""
    TASK_COUNT = auto()
    COUNTERS = auto()
    """For each share of the tasks, on a cache line of its own, how many have been taken."""
    EMPTY_TENSORS = auto()
    SPEC = auto()
    TENSORS = auto()
    THREADS = auto()
    BACKWARD = auto()
    ADDRESSES = auto()
    """A table of buffers by tensors. Row indices count as the last buffer."""
    SIZES = auto()
    """`Extent.sizes`, and then `Extent.matrices` if there are row or column buffers."""
    TOTALS = auto()
    """A table of reductions by tensors. The workspace is free after it."""
    END = auto()
    ARGUMENTS = auto()
    """Each argument's number; then for each the address of its array by tensor, or else 0."""


class Chunk(_Fields):
    """A range of one tensor's elements. With indexed buffers, it is part `START` of `STOP`."""

    TENSOR = auto()
    START = auto()
    STOP = auto()
    ACCUMULATORS = auto()
    """Room for the row and column sums that are under way."""
    REDUCTIONS = auto()


class Frame(_Fields):
    """What a thread knows of its chunk."""

    LAUNCH = auto()
    CHUNK = auto()
    COLUMNS = auto()
    """The length of the rows that blocks do not cross."""
    ADDRESSES = auto()
    """A word for each buffer, then a float64 for each argument and for each reduction."""


def chunk_at(launch: Word, at: Word) -> Word:
    """A launch's chunk record."""
    length = launch[Launch.SPEC][Spec.REDUCTIONS] + Chunk.REDUCTIONS
    return launch[Launch.CHUNKS].skip(at * length)


def operand_at(spec: Word, at: Word) -> Word:
    """A kernel's operand record."""
    return spec.skip(spec[Spec.REDUCTIONS] + Spec.IS_PEAK + at * len(Operand))


def address_of(launch: Word, buffer: Word, tensor: Word) -> Word:
    """Where a tensor's buffer starts."""
    return launch[Launch.ADDRESSES][buffer * launch[Launch.TENSORS] + tensor]


def size_of(launch: Word, tensor: Word) -> tuple[Word, Word]:
    """A tensor's rows and columns in the extent."""
    size = launch[Launch.SIZES].skip(tensor * 2)
    return size[0], size[1]


def matrix_of(launch: Word, tensor: Word) -> tuple[Word, Word]:
    """The rows and columns of a tensor's matrices."""
    return size_of(launch, tensor + launch[Launch.TENSORS])


def block_start(spec: Word, element: Word, columns: Word) -> Word:
    """The nearest place at or before an element where the body can start or stop."""
    return element - (spec[Spec.BLOCKED] > 0).pick(element % columns % BLOCK, 0)


def accumulator_words(count: Word, depth: Word, width: Word) -> Word:
    """A chunk's room for one buffer of sums, over `count` elements in slabs of `depth` x `width`.

    The slab in which the chunk starts has one accumulator, and the later ones share another.
    """
    return depth.equals(1).pick(0, (width + MARGIN) * (count > depth * width).pick(2, 1))


class Fingerprint(_Fields):
    """What the inspector tells of one tensor."""

    ADDRESS = auto()
    BYTES = auto()
    DIGEST = auto()
    VALUE = auto()


class Inspection(_Fields):
    """One call of the inspector."""

    LISTS = auto()
    """A Python list of `WIDTH` lists, each of `LENGTH` objects."""
    WIDTH = auto()
    LENGTH = auto()
    ROWS = auto()
    API = auto()
    THREAD_NUMBER = auto()
    """As in `Spec`."""
    ENTRIES = auto()
    """A Python list of `LENGTH` dicts, if there are keys."""
    KEYS = auto()
    """A Python list. The lists from the second on are filled with what the dicts hold for these."""
    KEY_COUNT = auto()
    KNOWN = auto()
    """Earlier rows, or 0. With them, the last list is filled with the first one's gradients."""
    FOUND = auto()
    """The rows that the Python half is done with. This and the rest start at 0."""
    CLAIMS = auto()
    """How many threads have offered to take the other half."""
    OTHERS = auto()
    """How many objects were marked `OTHER_TYPE`."""
    MISSES = auto()
    """How often an entry was no plain dict or lacked a key, or with `KNOWN` had other keys."""
    CHANGES = auto()
    """How many rows differ from those `KNOWN`, but for values and the places of gradients."""


OTHER_TYPE = -1
"""The `BYTES` that mark an object which is neither a Tensor nor a Parameter."""
API = (
    *("list_item", "type_of", "release", "as_pointer", "get", "cdata", "Tensor", "Parameter"),
    *("set_item", "dict_item", "retain", "dict", "dict_size", "attribute", "grad"),
    *("layout", "dtype", "dim", "sizes", "strides", "device_type", "device_index"),
    *("storage_offset", "storage_size", "data_ptr", "element_size", "is_neg", "is_conj"),
    *("strided", "float32", "cpu"),
)
"""The inspector's table of functions and constants."""
