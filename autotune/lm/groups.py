"""The caches of one kind and in one state, which a step moves together."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import mlx.core as mx

from autotune.lm import pages
from autotune.lm.adapters import Adapter, Move, resized
from autotune.ops.append.problem import PAGE_ROWS


@dataclass(slots=True)
class Group:
    """One step's view of them.

    Attributes:
        paged: Whether the step appends to their pages, and returns those in place of the buffers.
        span: The slots that their pages hold, if they have any.
        flushed_bytes: The size of the buffers to which this step has moved the pages' rows.
        paging: The pages' first slot and the buffers behind them, until the step is committed.
    """

    index: int
    adapter: Adapter
    paged: bool
    capacity: int
    caches: list[Any]
    span: tuple[int, int] | None = None
    flushed_bytes: int = 0
    paging: tuple[int, list[mx.array]] | None = None

    def flush(self) -> None:
        if self.span:
            self.flushed_bytes, self.span = sum(b.nbytes for b in self.buffers()), None
            for cache in self.caches:
                pages.flush(cache)

    def buffers(self) -> list[mx.array]:
        """Without the rows of any page."""
        if self.span:
            return [buffer for c in self.caches for buffer in c.__dict__[pages.NAME][:2]]
        if self.adapter.parts == 1:
            return [buffer for c in self.caches for buffer in (c.keys, c.values)]
        return [buffer for c in self.caches for buffer in (*c.keys, *c.values)]

    def positions(self) -> list[mx.array]:
        """The offsets and left paddings of a batch's layers."""
        return [array for c in self.caches for array in (c.offset, c.left_padding)]

    def inputs(self, move: Move, tokens: int, poison: float) -> list[mx.array]:
        """Its scalars, a batch's positions, its buffers, and then any pages."""
        first, paged = self.caches[0], self.paged
        dense = self.span and not move.arrange and move.capacity >= self.capacity
        if poison or not (paged and self._continues(move, tokens)):
            self.flush()
        buffers = self.buffers() if self.span else self._fitted(move, poison)
        start = self.span[0] if self.span else move.row
        offset = 0 if self.adapter.batched else first.offset
        numbers = move.shift, move.length, move.oldest, start, move.row - start, offset, move.row
        # Scalars, which MLX takes from a pool. Any longer array is an allocation on CUDA.
        arrays = [*map(mx.array, numbers)]
        arrays += (first.offset, first.left_padding) if self.adapter.batched else ()
        if not paged:
            return arrays + buffers
        # A view, such as a filtered batch, would be copied for each step's launch.
        buffers = buffers if dense else list(map(mx.contiguous, buffers))
        self.paging = None if poison else (start, buffers)
        return arrays + buffers + self._page_rows(buffers)

    def commit(self, move: Move, tokens: int, outputs: Iterator[mx.array]) -> None:
        """This drops the caches' hold on old buffers, which lets MLX write to those in place."""
        if self.adapter.batched:
            offset, padding = next(outputs), next(outputs)
            for cache in self.caches:
                # Each needs handles of its own, since mlx-lm changes them with `+=`.
                cache.offset, cache.left_padding = offset.__copy__(), padding.__copy__()
        for cache in self.caches:
            cache.__dict__.update(move.counters)
        if self.paging:
            self._leave_pages(*self.paging, move.row + tokens, outputs)
        elif (parts := self.adapter.parts) == 1:
            for cache in self.caches:
                cache.keys, cache.values = next(outputs), next(outputs)
        else:
            for cache in self.caches:
                packed = type(cache.keys)
                cache.keys = packed(islice(outputs, parts))
                cache.values = packed(islice(outputs, parts))

    def _continues(self, move: Move, tokens: int) -> bool:
        """Whether the step's rows can go into the pages that there are."""
        if self.span is None or move.arrange or move.capacity != self.capacity:
            return False
        first, end = self.span
        # A trim leaves rows to be overwritten. In a ring, those after the step's are still needed.
        follows = move.row == end or (first <= move.row < end and move.length == move.row + tokens)
        return follows and move.row + tokens <= first + PAGE_ROWS

    def _fitted(self, move: Move, poison: float) -> list[mx.array]:
        """The buffers at the step's capacity, under handles that the program does not hold."""
        buffers = list(map(move.arrange or mx.array.__copy__, self.buffers()))
        if poison and move.length < move.capacity:
            return [resized(resized(b, move.length), move.capacity, poison) for b in buffers]
        if not move.arrange and move.capacity != self.capacity:
            return [resized(buffer, move.capacity) for buffer in buffers]
        return buffers

    def _page_rows(self, buffers: list[mx.array]) -> list[mx.array]:
        if self.span:
            return [cache.__dict__[pages.NAME].rows for cache in self.caches]
        pairs = zip(buffers[::2], buffers[1::2], strict=True)
        kinds = [((*k.shape[:2], PAGE_ROWS, k.shape[3] + v.shape[3]), k.dtype) for k, v in pairs]
        blanks = {kind: mx.zeros(*kind) for kind in set(kinds)}
        return [blanks[kind] for kind in kinds]

    def _leave_pages(
        self, first: int, buffers: list[mx.array], end: int, outputs: Iterator[mx.array]
    ) -> None:
        pages.prepare(self.adapter.kind)
        for cache, keys, values in zip(self.caches, buffers[::2], buffers[1::2], strict=True):
            held = cache.__dict__
            held[pages.NAME] = pages.Page(keys, values, next(outputs), first, end)
            if not self.span:
                del held["keys"], held["values"]
        self.paging = None
