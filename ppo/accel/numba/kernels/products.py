"""Matrix products, for matrices so small that BLAS spends half its time on packing them.

Each entry is one running sum, in order. So unlike BLAS, a row's result doesn't depend on the rows
beside it. Numba can't keep a tile of sums in registers, so that step is written in LLVM's terms.
"""

from collections.abc import Callable

import numba
from llvmlite import binding, ir
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Signature
from numba.extending import intrinsic

from ppo.accel.numba.kernels.jit import Array, kernel


def _registers() -> tuple[int, int]:
    """The floats in a vector register, and how many registers a tile may be across."""
    features = getattr(numba.config, "CPU_FEATURES", None)
    if features is None:
        try:
            features = binding.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM can't tell on some ARM systems
            features = ""
    if "+avx512f" in features:
        return 16, 4
    return (8, 2) if "+avx" in features else (4, 4)


LANES, ACROSS = _registers()
WIDE_ROWS, NARROW_ROWS = 4, 8
NARROW_LANES = min(LANES, 8)  # for heads, which have few outputs
FLOAT, INDEX, INT = ir.FloatType(), ir.IntType(64), ir.IntType(32)


class _Emitter:
    """Vector instructions on 2-D arrays. Masked lanes are neither read nor written."""

    def __init__(self, builder: ir.IRBuilder, lanes: int) -> None:
        self.builder, self.lanes, self.vector = builder, lanes, ir.VectorType(FLOAT, lanes)
        self.mask: ir.Value | None = None

    def keep_lanes(self, count: ir.Value) -> None:
        lanes = ir.Constant(ir.VectorType(INT, self.lanes), list(range(self.lanes)))
        limit = self.broadcast(self.builder.trunc(count, INT))
        self.mask = self.builder.icmp_signed("<", lanes, limit)

    def broadcast(self, value: ir.Value) -> ir.Value:
        empty = ir.Constant(ir.VectorType(value.type, self.lanes), None)
        first = self.builder.insert_element(empty, value, INT(0))
        return self.builder.shuffle_vector(first, empty, ir.VectorType(INT, self.lanes)(None))

    def row(self, array: Array, wanted: ir.Value) -> ir.Value:
        """The last row stands in for those past it, so a tile at the edge only repeats work."""
        last = self.builder.sub(self.builder.extract_value(array.shape, 0), INDEX(1))
        return self.builder.select(self.builder.icmp_signed("<", wanted, last), wanted, last)

    def address(
        self, array: Array, row: ir.Value, column: ir.Value, kind: ir.Type | None = None
    ) -> ir.Value:
        down, right = map(self.builder.mul, (row, column), self.strides(array))
        start = self.builder.bitcast(array.data, cgutils.voidptr_t)
        entry = self.builder.gep(start, [self.builder.add(down, right)])
        return self.builder.bitcast(entry, (kind or self.vector).as_pointer())

    def strides(self, array: Array) -> list[ir.Value]:
        return cgutils.unpack_tuple(self.builder, array.strides)

    def load(self, address: ir.Value) -> ir.Value:
        if self.mask is None:
            return self.builder.load(address, align=4)
        return self.call("masked.load", self.vector, address, INT(4), self.mask, self.vector(None))

    def store(self, value: ir.Value, address: ir.Value) -> None:
        if self.mask is None:
            self.builder.store(value, address, align=4)
        else:
            self.call("masked.store", ir.VoidType(), value, address, INT(4), self.mask)

    def call(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        name = f"llvm.{name}.v{self.lanes}f32" + ".p0" * name.startswith("masked")
        kind = ir.FunctionType(result, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, args)


def _tile(height: int, across: int, lanes: int) -> Callable[..., None]:
    """An intrinsic for the tile of `multiply` whose corner is (top, left)."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> None:
        out, start, a, b = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:4], args, strict=False)
        )
        emit, (top, left) = _Emitter(builder, lanes), args[4:]
        if across == 1:
            emit.keep_lanes(builder.sub(builder.extract_value(out.shape, 1), left))
        rows = [emit.row(out, builder.add(top, INDEX(r))) for r in range(height)]
        columns = [builder.add(left, INDEX(c * lanes)) for c in range(across)]
        sums = [[cgutils.alloca_once(builder, emit.vector) for _ in columns] for _ in rows]
        for row, totals in zip(rows, sums, strict=True):
            for column, total in zip(columns, totals, strict=True):
                builder.store(emit.load(emit.address(start, emit.row(start, row), column)), total)
        with cgutils.for_range(builder, builder.extract_value(b.shape, 0)) as loop:
            factors = [emit.load(emit.address(b, loop.index, column)) for column in columns]
            for row, totals in zip(rows, sums, strict=True):
                x = emit.broadcast(builder.load(emit.address(a, row, loop.index, FLOAT)))
                for y, total in zip(factors, totals, strict=True):
                    added = emit.call("fmuladd", emit.vector, x, y, builder.load(total))
                    builder.store(added, total)
        for row, totals in zip(rows, sums, strict=True):
            for column, total in zip(columns, totals, strict=True):
                emit.store(builder.load(total), emit.address(out, row, column))

    def tile(_: object, out: Type, start: Type, a: Type, b: Type, top: Type, left: Type) -> object:
        return numba.void(out, start, a, b, numba.int64, numba.int64), generate

    return intrinsic(tile)


_wide_tile = _tile(WIDE_ROWS, ACROSS, LANES)
_row_tile = _tile(1, ACROSS, LANES)
_narrow_tile = _tile(NARROW_ROWS, 1, NARROW_LANES)


@kernel()
def multiply(out: Array, start: Array, a: Array, b: Array) -> None:
    """`out[:] = start + a @ b` in float32. `start` may be one row, or `out` itself.

    Only `a` may be transposed. It may have more columns than `b` has rows.
    """
    rows, columns = out.shape
    wide = columns - columns % (ACROSS * LANES)
    for left in range(0, wide, ACROSS * LANES):
        if rows == 1:
            _row_tile(out, start, a, b, 0, left)
            continue
        for top in range(0, rows, WIDE_ROWS):
            _wide_tile(out, start, a, b, top, left)
    for left in range(wide, columns, NARROW_LANES):
        for top in range(0, rows, NARROW_ROWS):
            _narrow_tile(out, start, a, b, top, left)
