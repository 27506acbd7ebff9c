"""Users' own types: named groups of tiles and compile-time values."""

from __future__ import annotations

import dataclasses
from typing import Any

from hipsr_dsl.errors import CompileError
from hipsr_dsl.ir_builder.merging import from_parts
from hipsr_dsl.ir_builder.values import Record, describe
from hipsr_dsl.language.markers import constexpr_function
from hipsr_dsl.language.registry import builtin


def aggregate(cls: type) -> type:
    """Let kernels make instances of a class with annotated fields, and call its kernel methods."""
    if isinstance(constructor := vars(cls).get("__init__"), constexpr_function):
        cls.__init__ = constructor.fn  # type: ignore[misc]
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    dataclasses.dataclass(eq=False)(cls)
    bases = (cls,) if issubclass(cls, Record) else (cls, Record)
    return type(cls.__name__, bases, {**names, "is_builtin": True})


@builtin
def aggregate_replace(instance: Any, **changes: Any) -> Any:
    """A copy of an aggregate, with some fields changed."""
    if not isinstance(instance, Record):
        raise CompileError(f"tl.aggregate_replace takes an aggregate, but this is {describe(instance)}")
    fields = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}  # type: ignore[arg-type]
    if unknown := changes.keys() - fields.keys():
        raise CompileError(
            f"{describe(instance)} has no field `{min(unknown)}`", f"Its fields are {', '.join(fields)}."
        )
    return from_parts(type(instance), list((fields | changes).values()))
