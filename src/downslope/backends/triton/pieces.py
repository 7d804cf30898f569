"""Cuts the tensors of a launch into chunks, and the chunks into pages."""

from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from downslope.backends.launch import Extent
from downslope.backends.triton.source import CHUNK_BLOCKS
from downslope.ir.graph import BLOCK, Level

Indices = NDArray[np.int64]


class Pieces:
    """A chunk is a run of one tensor's blocks, and a piece is a run of its chunks in one page.

    The chunks are the same whatever the pages are, and so the sums are too.
    """

    def __init__(self, extent: Extent, blocked: bool, page_chunks: int | None) -> None:
        rows, columns = np.array(extent.sizes, np.int64).reshape(-1, 2).T
        if not blocked:
            rows, columns = np.ones_like(rows), extent.counts
        per_row = -(-columns // BLOCK)
        self.bounds: Indices = np.append(0, np.cumsum(-(-rows * per_row // CHUNK_BLOCKS)))
        """Each tensor's first chunk, and the end."""
        chunks = int(self.bounds[-1])
        self.pages = list(pairwise([*range(0, chunks, page_chunks or chunks or 1), chunks]))
        """Each page's first and end chunk."""
        self.cuts: Indices = np.union1d(self.bounds, np.array(self.pages, np.int64))
        """Each piece's first chunk, and the end."""
        self.tensors = tensors = np.searchsorted(self.bounds, self.cuts[:-1], "right") - 1
        heads = tensors, self.bounds[tensors], rows[tensors], columns[tensors]
        self.heads = np.column_stack([*heads, extent.matrices.reshape(-1, 2)[tensors]])

    @cached_property
    def spans(self) -> dict[Level, Indices]:
        """Where in each kind of buffer each piece starts and ends, as two rows."""
        _, firsts, rows, columns, height, width = self.heads.T
        per_row, ends = -(-columns // BLOCK), np.stack([self.cuts[:-1], self.cuts[1:]])
        blocks = np.minimum((ends - firsts) * CHUNK_BLOCKS, rows * per_row)
        elements = blocks // per_row * columns + blocks % per_row * BLOCK
        to_end = np.array([[0], [1]])
        in_rows, in_row = np.divmod(elements - to_end, width)
        # A piece that has parts of two rows is given all the columns of its matrices.
        in_row = np.where(in_rows[0] == in_rows[1], in_row + to_end, width * to_end)
        return {
            Level.BLOCK: blocks,
            Level.ELEMENT: elements,
            Level.ROW: in_rows + to_end,
            Level.COLUMN: in_rows // height * width + in_row,
        }

    def owners(self) -> NDArray[np.int32]:
        """Each chunk's piece."""
        return np.repeat(np.arange(len(self.tensors), dtype=np.int32), np.diff(self.cuts))

    def of_page(self, page: int) -> range:
        """The pieces of a page."""
        return range(*np.searchsorted(self.cuts, self.pages[page]).tolist())
