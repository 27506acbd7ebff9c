"""A dot, as a register-blocked micro-kernel over a stored left operand and a panelled right one."""

from __future__ import annotations

import itertools
import math

from hipsr_dsl.backends.cpu.emit.dot_operands import Operand, each_iteration
from hipsr_dsl.backends.cpu.emit.evaluator import Evaluator
from hipsr_dsl.backends.cpu.emit.frame import Frame
from hipsr_dsl.backends.cpu.emit.instructions import FALLBACKS, INSTRUCTIONS
from hipsr_dsl.backends.cpu.emit.live_extents import live_extent
from hipsr_dsl.backends.cpu.emit.next_tiles import NextTile, fetch_shares
from hipsr_dsl.backends.cpu.emit.subnormals import meets_no_subnormal
from hipsr_dsl.backends.cpu.ops import BATCH, BIASED, BLOCK, MICROKERNEL
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.backends.llvm.elementwise import element_constant
from hipsr_dsl.tile.analysis.elements import inputs
from hipsr_dsl.tile.ir import Op
from hipsr_dsl.tile.ops import LEFT, RIGHT

_UNROLLED_PRODUCTS = 96  # Shared among a kernel's dots, down to the next figure.
_FEWEST_UNROLLED_PRODUCTS = 32
_DEEPEST_UNROLL = 8
_PRODUCTS_PER_PREFETCH = 384
_MANY_DOTS = 5  # From here on, compiling them is what users wait for, and each gets one height of block.
_FALLBACK_ROWS = 4  # Widened factors take registers of their own.
_NARROWEST_REGISTER = 16  # Bytes.
_BIASED_ZEROS = llvm.i32(0x80808080)


def emit_microkernel(frame: Frame, op: Op, next_tiles: list[NextTile], iterations: llvm.Value) -> None:
    """A batch has the operands of several `iterations`, ending with those in the current slots."""
    shape, kernel = op.result.shape, _MicroKernel(frame, op, next_tiles, iterations)
    needed = [live_extent(frame, op.result, len(shape) - back) for back in (2, 1)]
    with frame.loops(shape, range(len(shape) - 2)) as counters:
        batch = list(counters.values())
        if op[MICROKERNEL] in FALLBACKS:
            with frame.code.when(meets_no_subnormal(frame, op, batch, iterations)) as otherwise:
                kernel.emit(batch, *needed)
                otherwise()
                _Fallback(frame, op, iterations).emit(batch, *needed)
        else:
            kernel.emit(batch, *needed)


def _split_evenly(extent: int, most: int) -> list[tuple[int, int, int]]:
    """Cuts an extent into the fewest pieces of at most `most`, as (start, stop, size) for each size."""
    pieces = -(-extent // most)
    small, larger = divmod(extent, pieces)
    boundary = larger * (small + 1)
    return [run for run in [(0, boundary, small + 1), (boundary, extent, small)] if run[0] < run[1]]


class _MicroKernel:
    def __init__(self, frame: Frame, op: Op, next_tiles: list[NextTile], iterations: llvm.Value) -> None:
        self.frame, self.code, self.op = frame, frame.code, op
        self.next_tiles, self.iterations = next_tiles, iterations
        (*batch_shape, height, width), block = op.result.shape, op[BLOCK]
        self.depth, self.instruction = op[RIGHT].shape[-2], INSTRUCTIONS[op[MICROKERNEL]]
        self.group = op[LEFT].shape[-1] // self.depth  # How many of the left's elements a step takes.
        self.row_runs = _split_evenly(height, block.rows)
        if frame.dot_count >= _MANY_DOTS and height % 4 == 0 and block.rows >= 4:
            self.row_runs = [(0, height, math.gcd(height, 1 << block.rows.bit_length() - 1))]

        def depth_for(products: int) -> int:
            depth = max(1, products // (self.row_runs[0][2] * block.vectors))
            return math.gcd(self.depth, 1 << depth.bit_length() - 1)

        products = max(_UNROLLED_PRODUCTS // frame.dot_count, _FEWEST_UNROLLED_PRODUCTS)
        self.unroll = min(depth_for(products), _DEEPEST_UNROLL)
        self.trip_depth = depth_for(_PRODUCTS_PER_PREFETCH) if next_tiles else self.depth
        row_blocks = sum((bottom - top) // rows for top, bottom, rows in self.row_runs)
        blocks = math.prod(batch_shape) * row_blocks * -(-width // block.columns)
        self.trips = blocks * op[BATCH] * self.depth // self.trip_depth
        self.trips_done = self.code.variable(llvm.i64(0))

    def emit(self, batch: list[llvm.Value], needed_rows: llvm.Value, needed_columns: llvm.Value) -> None:
        code, width, block = self.code, self.op.result.shape[-1], self.op[BLOCK]
        whole_panels = width - width % block.columns
        for left, right in [(0, whole_panels), (whole_panels, width)]:
            if not (columns := min(right - left, block.columns)):
                continue
            # One panel stays in the first-level cache while all the rows pass by.
            with code.count(left, code.minimum(llvm.i64(right), needed_columns), columns) as column:
                starts = self.starting_sums([*batch, llvm.i64(0), column], -(-columns // block.lanes))
                for top, bottom, rows in self.row_runs:
                    with code.count(top, code.minimum(llvm.i64(bottom), needed_rows), rows) as row:
                        self.emit_block(
                            [*batch, code.hidden(row), code.hidden(column)], rows, columns, starts
                        )

    def starting_sums(self, corner: list[llvm.Value], vectors: int) -> list[llvm.Value]:
        """Zeros, less what the bias of the left operand will add: the product of a row of biased zeros."""
        code, lanes = self.code, self.op[BLOCK].lanes
        zero = element_constant(self.op.result.type.element, 0, lanes)
        if not self.op[BIASED]:
            return [zero] * vectors
        totals = [code.variable(zero) for _ in range(vectors)]
        with each_iteration(self.frame, self.iterations) as frame:
            right = Operand.at(frame, inputs(self.op)[1], corner)
            with code.count(0, self.depth) as k:
                for vector, total in enumerate(totals):
                    words = right.load(code, k, vector * lanes, lanes)
                    total.set(self.instruction(code, code.splat(_BIASED_ZEROS, lanes), words, total.get()))
        return [code.sub(zero, total.get()) for total in totals]

    def emit_block(self, corner: list[llvm.Value], rows: int, columns: int, starts: list[llvm.Value]) -> None:
        frame, code, lanes = self.frame, self.code, self.op[BLOCK].lanes
        *batch, top, first_column = corner

        def cell(row: int, start: int) -> Evaluator:
            counters = dict(enumerate([*batch, code.add(top, row), code.add(first_column, start)]))
            in_tile = llvm.constant_vector("i1", [start + lane < columns for lane in range(lanes)])
            return Evaluator(frame, counters, len(corner) - 1, lanes, in_tile=in_tile)

        cells = [cell(row, start) for row in range(rows) for start in range(0, columns, lanes)]
        # Summing apart from the addend keeps the rounding error of a long loop small.
        totals = [[code.variable(start) for start in starts] for _ in range(rows)]
        with each_iteration(self.frame, self.iterations) as iteration:
            self.accumulate(iteration, corner, totals)
        for each, result in zip(cells, [total.get() for total in itertools.chain(*totals)], strict=True):
            addend = inputs(self.op)[2]
            if addend[0].constant != 0:
                opcode, flags = ("fadd", "contract") if llvm.is_float(result.type) else ("add", "")
                result = code.binary(opcode, result, each.vector(*addend), flags)
            frame.write(self.op.result, list(each.counters.values()), result, each.in_tile)

    def accumulate(self, frame: Frame, corner: list[llvm.Value], totals: list[list[llvm.Variable]]) -> None:
        code, (*batch, top, first_column), zero = self.code, corner, llvm.i64(0)
        left = Operand.at(frame, inputs(self.op)[0], [*batch, top, zero])
        right = Operand.at(frame, inputs(self.op)[1], [*batch, zero, first_column])
        with code.count(0, self.depth, self.trip_depth) as trip:
            fetch_shares(code, self.next_tiles, self.trips_done, self.trips)
            with code.count(0, self.trip_depth, self.unroll) as step:
                first = code.add(trip, step)
                operands = left.moved(code, zero, code.mul(first, self.group)), right.moved(code, first, zero)
                for k in range(self.unroll):
                    self.add_outer_product(*operands, k, totals)

    def add_outer_product(
        self, left: Operand, right: Operand, k: int, totals: list[list[llvm.Variable]]
    ) -> None:
        code, lanes = self.code, self.op[BLOCK].lanes
        vectors = [right.load(code, k, each * lanes, lanes) for each in range(len(totals[0]))]
        for row, row_totals in enumerate(totals):
            factor = code.splat(code.load(right.element, left.moved(code, row, k * self.group).start), lanes)
            for values, total in zip(vectors, row_totals, strict=True):
                total.set(self.instruction(code, factor, values, total.get()))
            self.pin(row_totals)

    def pin(self, totals: list[llvm.Variable]) -> None:
        """Or LLVM would load ahead, and multiply late, until the sums no longer fit in registers."""
        target, lanes = self.frame.target, self.op[BLOCK].lanes
        is_whole = lanes * self.op.result.type.itemsize >= _NARROWEST_REGISTER
        sums = [total.get() for total in totals if is_whole]
        self.code.pin(sums, "w" if target.architecture == "aarch64" else "v")


class _Fallback(_MicroKernel):
    """Stands in for an instruction that would flush a subnormal. That is rare, so its code is short."""

    def __init__(self, frame: Frame, op: Op, iterations: llvm.Value) -> None:
        super().__init__(frame, op, [], iterations)
        height = op.result.shape[-2]
        self.instruction, self.unroll = FALLBACKS[op[MICROKERNEL]], 1
        self.row_runs = [(0, height, math.gcd(height, _FALLBACK_ROWS))]
