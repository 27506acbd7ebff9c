"""Element types, under Triton's names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, eq=False)
class dtype:
    """The type of one element. There is one instance of each, so identity is equality."""

    name: str
    kind: Literal["int", "uint", "float"]
    primitive_bitwidth: int
    mlir_name: str
    array_name: str  # What NumPy, ml_dtypes and PyTorch call it.

    @property
    def itemsize(self) -> int:
        return max(1, self.primitive_bitwidth // 8)

    def __repr__(self) -> str:
        return self.name


int1 = dtype("int1", "uint", 1, "i1", "bool")
int8 = dtype("int8", "int", 8, "i8", "int8")
int16 = dtype("int16", "int", 16, "i16", "int16")
int32 = dtype("int32", "int", 32, "i32", "int32")
int64 = dtype("int64", "int", 64, "i64", "int64")
uint8 = dtype("uint8", "uint", 8, "i8", "uint8")
uint16 = dtype("uint16", "uint", 16, "i16", "uint16")
uint32 = dtype("uint32", "uint", 32, "i32", "uint32")
uint64 = dtype("uint64", "uint", 64, "i64", "uint64")
float8e4nv = dtype("fp8e4nv", "float", 8, "f8E4M3FN", "float8_e4m3fn")
float8e4b8 = dtype("fp8e4b8", "float", 8, "f8E4M3FNUZ", "float8_e4m3fnuz")
float8e5 = dtype("fp8e5", "float", 8, "f8E5M2", "float8_e5m2")
float8e5b16 = dtype("fp8e5b16", "float", 8, "f8E5M2FNUZ", "float8_e5m2fnuz")
float16 = dtype("fp16", "float", 16, "f16", "float16")
bfloat16 = dtype("bf16", "float", 16, "bf16", "bfloat16")
float32 = dtype("fp32", "float", 32, "f32", "float32")
float64 = dtype("fp64", "float", 64, "f64", "float64")

BY_NAME = {value.name: value for value in list(globals().values()) if isinstance(value, dtype)}
BY_ARRAY_NAME = {value.array_name: value for value in BY_NAME.values()}
