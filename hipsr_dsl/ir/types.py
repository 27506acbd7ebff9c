"""hipsr's type and attributes, and the constraints that ops put on types and attributes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from hipsr_dsl.ir import mlir

CONTEXT_TYPE = "!hipsr.context"
SHAPE_TYPE = "!shape.shape"


class Enumeration(NamedTuple):
    """An attribute written `#hipsr.mnemonic<case>`."""

    mnemonic: str
    title: str  # What hip-ep's diagnostics call it.
    cases: tuple[str, ...]

    def spell(self, case: str) -> str:
        return f"#hipsr.{self.mnemonic}<{case}>"

    def get(self, case: str) -> mlir.ir.Attribute:
        if case not in self.cases:
            raise ValueError(f"#hipsr.{self.mnemonic} is one of {', '.join(self.cases)}, not {case!r}")
        return mlir.ir.Attribute.parse(self.spell(case))

    def case_of(self, attribute: mlir.ir.Attribute | None) -> str | None:
        text = str(attribute)
        return next((case for case in self.cases if text == self.spell(case)), None)


MEMORY_SPACE = Enumeration("mem", "MemorySpace", ("host", "device", "pinned", "managed"))
PLACEHOLDER_TYPE = Enumeration("placeholder_type", "PlaceholderType", ("normal", "barrier"))
ENUMERATIONS = {enumeration.mnemonic: enumeration for enumeration in (MEMORY_SPACE, PLACEHOLDER_TYPE)}


def context_type() -> mlir.ir.Type:
    return mlir.ir.Type.parse(CONTEXT_TYPE)


def shape_type() -> mlir.ir.Type:
    return mlir.ir.Type.parse(SHAPE_TYPE)


def is_context(type: mlir.ir.Type) -> bool:
    return str(type) == CONTEXT_TYPE


def is_tensor(type: mlir.ir.Type) -> bool:
    return isinstance(type, mlir.ir.RankedTensorType)


def is_memref(type: mlir.ir.Type) -> bool:
    return isinstance(type, mlir.ir.MemRefType)


def space_of(type: mlir.ir.Type) -> str | None:
    """The hipsr memory space of a ranked tensor or memref, if it has one."""
    if is_tensor(type):
        return MEMORY_SPACE.case_of(type.encoding)
    return MEMORY_SPACE.case_of(type.memory_space) if is_memref(type) else None


def dynamic_axes(type: mlir.ir.ShapedType) -> list[int]:
    return [axis for axis in range(type.rank) if type.is_dynamic_dim(axis)]


def byte_size(element: mlir.ir.Type) -> int | None:
    """How much memory one element takes, if the type says."""
    ir = mlir.ir
    if isinstance(element, ir.ComplexType):
        return 2 * (byte_size(element.element_type) or 0)
    if isinstance(element, ir.IntegerType | ir.FloatType):
        return -(-element.width // 8)
    return 8 if isinstance(element, ir.IndexType) else None


def is_resource(attribute: mlir.ir.Attribute) -> bool:
    return not isinstance(attribute, mlir.ir.DenseElementsAttr) and str(attribute).startswith(
        "dense_resource<"
    )


def _is_elements(attribute: mlir.ir.Attribute) -> bool:
    dense = isinstance(attribute, mlir.ir.DenseElementsAttr)
    return dense or str(attribute).startswith(("dense_resource<", "sparse<"))


class Constraint(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]
    implied: str = ""  # The only type that it accepts, which custom syntax leaves out.


def exactly(spelling: str, description: str) -> Constraint:
    return Constraint(description, lambda type: str(type) == spelling, spelling)


ANY = Constraint("any type", lambda type: True)
CONTEXT = exactly(CONTEXT_TYPE, "Opaque hipsr execution context")
INDEX = exactly("index", "index")
SHAPE = exactly(SHAPE_TYPE, "")
DEVICE = Constraint("ranked device tensor or device memref", lambda type: space_of(type) == "device")
HOST = Constraint("ranked host tensor or host memref", lambda type: space_of(type) == "host")
DATA = Constraint("ranked tensor or hipsr memref", lambda type: is_tensor(type) or bool(space_of(type)))
SHAPED = Constraint("ranked tensor or memref", lambda type: is_tensor(type) or is_memref(type))
TENSOR = Constraint("ranked tensor of any type values", is_tensor)
MEMREF = Constraint("memref of any type values", is_memref)
DEVICE_MEMREF = Constraint("device memref", lambda type: is_memref(type) and space_of(type) == "device")

I64 = Constraint(
    "64-bit signless integer attribute",
    lambda attribute: isinstance(attribute, mlir.ir.IntegerAttr) and str(attribute.type) == "i64",
)
I64_ARRAY = Constraint(
    "i64 dense array attribute", lambda attribute: isinstance(attribute, mlir.ir.DenseI64ArrayAttr)
)
ELEMENTS = Constraint("constant vector/tensor attribute", _is_elements)
PLACEHOLDER_KIND = Constraint(
    "hipsr placeholder shape dependency category", lambda attribute: bool(PLACEHOLDER_TYPE.case_of(attribute))
)
