"""Python's objects, through its C interface. A null reference stands for an exception that has been set."""

from __future__ import annotations

from hipsr_dsl.backends.llvm.notation import Code, Operand, Word, routine


def new_reference(code: Code, value: Word) -> Word:
    code.invoke("Py_IncRef", value)
    return value


def release(code: Code, *references: Word) -> None:
    """Any may be null."""
    for each in references:
        code.invoke("Py_DecRef", each)


def item_of(code: Code, items: Word, position: Operand) -> Word:
    """Borrowed from a tuple."""
    return code.invoke("PyTuple_GetItem", items, position)


def vector_of(code: Code, *items: Word) -> Word:
    vector = code.array(len(items))
    for position, item in enumerate(items):
        vector[position] = item
    return vector


@routine
def tuple_of(code: Code, vector: Word, count: Word) -> Word:
    code.return_if((items := code.invoke("PyTuple_New", count)) == 0, 0)
    with code.each(count) as index:
        code.invoke("PyTuple_SetItem", items, index, new_reference(code, vector[index]))
    return items


def call(code: Code, function: Word, *arguments: Word) -> Word:
    return code.invoke("PyObject_Vectorcall", function, vector_of(code, *arguments), len(arguments), 0)
