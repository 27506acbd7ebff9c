"""What a traced function gets in place of an array, a NumPy scalar or a tensor.

A proxy's class is made from the real one, so `isinstance` and `hasattr` answer as they would for the
real thing. Each attribute works as the real one does, or is refused.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from hipsr_dsl.errors import HipsrError
from hipsr_dsl.tracing.errors import error, unsupported
from hipsr_dsl.tracing.frames import can_catch, instruction_of, user_frame, user_site
from hipsr_dsl.tracing.numpy import indexing, numbers, op_table, selections
from hipsr_dsl.tracing.numpy.affine import first_varying
from hipsr_dsl.tracing.numpy.array import TracedArray
from hipsr_dsl.tracing.numpy.dispatch import OpInfo, dispatch
from hipsr_dsl.tracing.numpy.inference import ValuesAndIndices
from hipsr_dsl.tracing.numpy.numbers import Number
from hipsr_dsl.tracing.numpy.ufuncs import UNTRACED_DESTINATION
from hipsr_dsl.tracing.pytorch import is_tensor_class

PROXY_CLASSES: set[type] = set()  # Test `type(x) in PROXY_CLASSES`, as `isinstance` sees the real class.

MARK = "traced "  # Their names begin with it, and so appear in the errors of C functions that reject them.

_OUTSIDE = "Do it outside the traced function."
_REFUSED = {
    "__bool__": (
        "a traced function cannot branch on an array's values, which are not known until it runs",
        "Choose between results with np.where, and combine conditions with & and |.",
    ),
    **dict.fromkeys(
        ("__float__", "__int__", "__index__", "__complex__", "__round__", "__hash__", "item", "tolist"),
        ("converting an array to a Python number cannot be traced", "Use NumPy's functions, not math's."),
    ),
    **dict.fromkeys(
        ("__str__", "__repr__", "__format__"),
        ("printing or formatting an array cannot be traced, as its values are not known yet", _OUTSIDE),
    ),
    "__reduce_ex__": ("pickling an array cannot be traced", _OUTSIDE),
    "__setattr__": ("setting an attribute of an array cannot be traced", _OUTSIDE),
}
_KEPT = (vars(object).keys() | {"__module__", "__del__", "__dict__", "__weakref__"}) - _REFUSED.keys()
_TENSOR_FACTS = {
    *("shape", "dtype", "ndim", "device", "layout", "is_cpu", "is_cuda", "is_sparse", "itemsize", "nbytes"),
    *("dim", "numel", "element_size", "is_floating_point", "is_complex"),
}
_STORES = ("STORE_SUBSCR", "STORE_SLICE")
_CONVERSIONS = ("__float__", "__int__", "__complex__", "__bool__")
# The names under which an operator on a real tensor reaches `__torch_function__`.
_TORCH_OPERATORS = {"div": "truediv", "remainder": "mod", "floor_divide": "floordiv"}


def is_proxy_class(kind: type) -> bool:
    return kind in PROXY_CLASSES or issubclass(kind, _Pair)


def array_of(proxy: Any) -> TracedArray:
    return object.__getattribute__(proxy, "_traced")


def _settled(proxy: Any) -> TracedArray:
    """For what needs its values in their final shape."""
    if (array := array_of(proxy)).selected:
        array.recorder.require_open()
        array.recorder.site = user_site()
    return selections.settle(array)


def _shape_of(proxy: Any) -> tuple[Any, ...]:
    """As the function is shown it."""
    array = _settled(proxy)
    array.recorder.has_used_sizes = True
    return tuple(map(numbers.as_int, array.shape))


def proxy_for(array: TracedArray) -> Any:
    known = array.recorder.proxies.get(array)
    if known is None or (proxy := known()) is None:
        if is_tensor_class(array.kind):
            torch = sys.modules["torch"]
            dtype, device = getattr(torch, array.dtype.name), array.recorder.device or "cpu"
            if (size := first_varying(array.shape)) is not None:
                size.give_up("the size of a tensor varies with it")
            make = torch.Tensor._make_wrapper_subclass
            proxy = make(_tensor_class(), array.shape, dtype=dtype, device=device)
        else:
            proxy = object.__new__(_numpy_class(array.kind))
        object.__setattr__(proxy, "_traced", array)
        array.recorder.proxies[array] = weakref.ref(proxy, id)  # With a callback, it is never shared.
    return proxy


def call(op: OpInfo, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    arrays: list[TracedArray] = []
    if Number in map(type, args) and (op.only_reads or op.is_operator or op.name in _PROMOTING):
        args = _promoted(op, args, kwargs)
    args = [_unwrapped(each, arrays) for each in args]
    kwargs = kwargs and {name: _unwrapped(each, arrays) for name, each in kwargs.items()}
    record = selections.dispatch_selected if any(each.selected for each in arrays) else dispatch
    return _wrapped(record(op, args, kwargs, arrays))


def _promoted(op: OpInfo, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """A number that varies in a loop becomes a scalar, of the dtype that NumPy would give it."""
    number, peers = next(each for each in args if type(each) is Number), args[op.name == "np.where" :]
    if (
        number._recorder.device is not None
        or "dtype" in kwargs
        or not op.takes_varying
        or op.name.endswith(".outer")
    ):
        numbers.give_up(number)
    kinds = [each.__class__() if type(each) is Number else getattr(each, "dtype", each) for each in peers]
    if not all(isinstance(each, int | float | complex | np.dtype) for each in kinds):
        numbers.give_up(number)
    dtype = np.result_type(*kinds)
    return [proxy_for(numbers.as_scalar(each, dtype)) if type(each) is Number else each for each in args]


def _indexed(self: Any, key: Any, *new: Any) -> Any:
    """`self[key]`, or with a third argument `self[key] = new`."""
    array = _settled(self)
    arrays = [array]

    def part_of(part: Any) -> Any:
        if type(part) is slice:
            for bound in filter(lambda each: type(each) in PROXY_CLASSES, (part.start, part.stop, part.step)):
                fix = "Index with start + np.arange(n)."
                _refuse(bound, unsupported("a slice whose bounds are an array's values", fix))
            return slice(*map(part_of, (part.start, part.stop, part.step)))
        extent = numbers.extent_of(part) if type(part) is Number else None
        return _unwrapped(part, arrays) if extent is None else extent

    key = tuple(map(part_of, key)) if isinstance(key, tuple) else part_of(key)
    has_arrays = len(arrays) > 1 or any(map(indexing.is_array, indexing.parts_of(key)))
    for each in arrays:
        selections.settle(each)
    values = [numbers.as_scalar(each, array.dtype) if type(each) is Number else each for each in new]
    arrays += [each for each in values if type(each) is TracedArray]
    values = [_unwrapped(each, arrays) for each in values]
    if any(type(each) is TracedArray and each.ndim and each.dtype == bool for each in indexing.parts_of(key)):
        return _wrapped(selections.index(array, indexing.parts_of(key), values, arrays))
    for each in arrays:
        selections.settle(each)
    if not new or has_arrays:
        op = op_table.SET_ITEM if new else op_table.GATHER if has_arrays else op_table.GET_ITEM
        return _wrapped(dispatch(op, [array, key, *values], {}, arrays))
    value: Any = values[0]
    # NumPy checks the key alone at full size, which costs nothing, and then the value against small samples.
    view = dispatch(op_table.GET_ITEM, [array, key], {}, arrays[:1])
    if issubclass(view.kind, np.generic) and not issubclass(array.kind, np.generic):
        if np.ndim(value):
            raise ValueError("setting an array element with a sequence.")
        view = dispatch(op_table.GET_ITEM, [array, (*indexing.parts_of(key), ...)], {}, arrays[:1])
    return dispatch(
        op_table.SET_ITEM,
        [view, ..., value],
        {},
        [*dict.fromkeys([view, *arrays[1:], *[value] * (value is array)])],
    )


# PyTorch would take a tensor for a sequence if its class defined these, so they come by `__torch_function__`.
_INDEXING = {"__getitem__": _indexed, "__setitem__": _indexed}
_PROMOTING = ("np.where", "np.clip")


def _unwrapped(operand: Any, arrays: list[TracedArray]) -> Any:
    kind = type(operand)
    if kind in PROXY_CLASSES:
        if (array := array_of(operand)) not in arrays:
            arrays.append(array)
        return array
    if issubclass(kind, tuple | list):
        items = [_unwrapped(each, arrays) for each in operand]
        if issubclass(kind, _Pair):
            return ValuesAndIndices(items[0], items[1], kind.__name__)
        return tuple(items) if issubclass(kind, tuple) else items
    return numbers.give_up(operand) if kind is Number else operand


def _wrapped(result: Any) -> Any:
    kind = type(result)
    if kind is TracedArray:
        return proxy_for(result)
    if kind is ValuesAndIndices:
        return _pair_class(result.name)(map(proxy_for, result[:2]))
    return kind(map(_wrapped, result)) if kind in (tuple, list) else result


def _refuse(proxy: Any, refusal: HipsrError) -> NoReturn:
    if type(proxy) is Number:
        numbers.give_up(proxy)
    array = array_of(proxy.values if issubclass(type(proxy), _Pair) else proxy)
    array.recorder.require_open()
    raise array.recorder.refuse(refusal, [array])


def _being_stored(proxy: Any) -> np.ndarray | None:
    """Its values, if NumPy is assigning it to part of an array that is not traced. That cannot wait."""
    array, frame = _settled(proxy), sys._getframe(2)
    recorder = array.recorder
    if (
        instruction_of(frame).opname not in _STORES
        or recorder.evaluate is None
        or recorder.device is not None
    ):
        return None
    recorder.require_open()
    recorder.site = user_site()
    return recorder.evaluate(array.value)


def _refusing(name: str, title: str) -> Callable[..., Any]:
    def method(self: Any, /, *_: Any, **__: Any) -> Any:
        if name == "__repr__" and not (array := array_of(self)).recorder.is_open:
            return f"<traced {array.dtype} array of shape {array.shape}>"
        if name in _CONVERSIONS and (values := _being_stored(self)) is not None:
            return getattr(values, name)()
        _refuse(self, error(*_REFUSED[name]) if name in _REFUSED else unsupported(title))

    return method


def _convert(self: Any, /, dtype: Any = None, **_: Any) -> np.ndarray:
    if (values := _being_stored(self)) is not None:
        return values
    doing = instruction_of(user_frame())
    if doing.opname in _STORES:
        _refuse(self, error(UNTRACED_DESTINATION, "Pass it as an argument, or make it with np.empty_like."))
    if doing.opname == "BINARY_SUBSCR" or doing.argrepr == "[]":
        _refuse(
            self,
            unsupported(
                "indexing an array that is not traced by one that is",
                "Pass it as an argument, or use np.take.",
            ),
        )
    what = "converting an array, as np.asarray and many library functions do,"
    _refuse(self, unsupported(what, "Use it as it is, or with .astype."))


def _dispatching(op: OpInfo, order: int = 1) -> Callable[..., Any]:
    return lambda *args, **kwargs: call(op, args[::order], kwargs)


def _array_ufunc(self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
    # An operator whose left operand is real comes here too, and for a tensor it means something else.
    may_be_operator = type(inputs[0]) not in PROXY_CLASSES and not keywords and ufunc in op_table.OPERATOR_OF
    if may_be_operator and instruction_of(sys._getframe(1)).opname in ("BINARY_OP", "COMPARE_OP"):
        return call(op_table.OPERATOR_OF[ufunc], inputs, {})
    if (op := op_table.of_ufunc(ufunc, method)) is None:
        _refuse(self, unsupported(f"{op_table.name_of(ufunc)}.{method}".removesuffix(".__call__")))
    return call(op, inputs, keywords)


def _array_function(self: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if function in op_table.QUERIES:
        return op_table.QUERIES[function](*args, **kwargs)
    if (op := op_table.of_function(function)) is None:
        _refuse(self, unsupported(op_table.name_of(function)))
    if PROXY_CLASSES.isdisjoint(map(type, leaves([*args, *kwargs.values()]))):
        _refuse(self, unsupported(f"{op.name} with these arguments", "Give the arrays in a list."))
    return call(op, args, kwargs)


def _torch_function(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    name = getattr(function.__self__ if function.__name__ == "__get__" else function, "__name__", "")
    member = getattr(sys.modules["torch"].Tensor, name, None)
    is_method = member in (function, getattr(function, "__self__", 0))
    is_in_place = name == f"{name.strip('_')}_"
    if is_method and name in _TENSOR_FACTS | {"size"}:
        array_of(args[0]).recorder.has_shown_dtype |= name == "dtype"
        array_of(args[0]).recorder.has_used_sizes |= name in ("shape", "size", "numel", "nbytes")
        with sys.modules["torch"]._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})
    if name in _INDEXING and type(args[0]) in PROXY_CLASSES:
        return _indexed(*args)
    word = _TORCH_OPERATORS.get(name.strip("_"), name.strip("_"))
    if is_method and not (kwargs or is_in_place) and len(args) == 2 and word in op_table.OPERATORS:
        return call(op_table.OPERATORS[word], args, {})
    self = next(each for each in leaves([*args, *(kwargs or {}).values()]) if type(each) in PROXY_CLASSES)
    if name == "__setitem__" or is_in_place and type(args[0]) not in PROXY_CLASSES:
        fix = "Pass it as an argument, or write a = a + b for a += b."
        _refuse(self, error(UNTRACED_DESTINATION, fix))
    title = f"Tensor.{name}" if is_method else f"PyTorch's {name}"
    _refuse(self, unsupported(title, "Write it with NumPy's functions, which take tensors here."))


def leaves(operands: Any) -> list[Any]:
    is_sequence = issubclass(type(operands), tuple | list)
    return [leaf for each in operands for leaf in leaves(each)] if is_sequence else [operands]


def _set_attribute(self: Any, name: str, value: Any) -> None:
    if name == "real" or name == "imag" and array_of(self).dtype.kind == "c":
        getattr(self, name)[...] = value
    else:
        _refuse(self, error(*_REFUSED["__setattr__"]))


def _length(self: Any) -> int:
    if not (shape := _shape_of(self)):
        raise TypeError("len() of unsized object")
    return operator.index(shape[0])


def _iterate(self: Any) -> Iterator[Any]:
    return map(self.__getitem__, range(_length(self)))


_OPERATORS: dict[str, Any] = {
    **{f"__{name}__": _dispatching(each) for name, each in op_table.OPERATORS.items()},
    **{f"__r{name}__": _dispatching(op_table.OPERATORS[name], -1) for name in op_table.IN_PLACE},
}
_MEMBERS: dict[str, Any] = {
    **_OPERATORS,
    **{f"__i{name}__": _dispatching(each) for name, each in op_table.IN_PLACE.items()},
    **{name: _dispatching(each) for name, each in op_table.METHODS.items()},
    **{name: property(_dispatching(each)) for name, each in op_table.PROPERTIES.items()},
    **_INDEXING,
    "__divmod__": _dispatching(op_table.DIVMOD),
    "__rdivmod__": _dispatching(op_table.DIVMOD, -1),
    "__len__": _length,
    "__iter__": _iterate,
    "__array__": _convert,
}
_NUMPY_MEMBERS: dict[str, Any] = {
    **_MEMBERS,
    "shape": property(_shape_of),
    "size": property(lambda self: math.prod(_shape_of(self))),
    "dtype": property(lambda self: array_of(self).real_dtype),
    "ndim": property(lambda self: array_of(self).ndim),
    "itemsize": property(lambda self: self.dtype.itemsize),
    "nbytes": property(lambda self: self.dtype.itemsize * self.size),
    "device": "cpu",
    "__array_priority__": 0.0,
    "__array_namespace__": lambda self, **_: np,
    "__copy__": _dispatching(op_table.COPY),
    "__deepcopy__": lambda self, memo: self.__copy__(),
}
_PROTOCOLS: dict[str, Any] = {"__array_ufunc__": _array_ufunc, "__array_function__": _array_function}
_REAL_CLASS = {"__class__": property(lambda self: array_of(self).kind)}


@functools.cache
def _numpy_class(real: type) -> type:
    members: dict[str, Any] = {}
    # NumPy would ask for the buffer before `__array__`, where Python 3.12 and later let a class offer one.
    for name in set(dir(real)) - (_KEPT - _OPERATORS.keys()) - {"__buffer__"}:
        attribute, refusal = getattr(real, name), _refusing(name, f"{real.__name__}.{name}")
        members[name] = _NUMPY_MEMBERS.get(name, refusal if callable(attribute) else property(refusal))
    for name in ("__array_struct__", "__array_interface__"):  # NumPy looks for these before `__array__`.
        members[name] = property(functools.partial(_unless_being_stored, name))
    if issubclass(real, np.generic):
        # Python would iterate over anything that can be indexed, and NumPy needs protocols that scalars lack.
        members |= {"__iter__": None, "__torch_function__": classmethod(_torch_function)}
        members["__getattribute__"] = _hiding({"__iter__", *_PROTOCOLS})
    else:
        members |= {"__hash__": None, "__setattr__": _set_attribute}
    members |= _PROTOCOLS | _REAL_CLASS | {"__slots__": ("_traced", "__weakref__")}
    PROXY_CLASSES.add(made := type(f"{MARK}{real.__name__}", (), members))
    return made


def _unless_being_stored(name: str, proxy: Any) -> Any:
    if instruction_of(sys._getframe(1)).opname in _STORES:
        raise AttributeError(name)
    return _convert(proxy)


def _hiding(names: set[str]) -> Callable[[Any, str], Any]:
    def get(self: Any, name: str) -> Any:
        if name in names:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return object.__getattribute__(self, name)

    return get


Number.array_ufunc = _array_ufunc


class _SizeOrMethod(int):
    """`size` is a method of tensors. Code that does not call it is NumPy's, and wants a number."""

    shape: Any
    numpy_only: list[Any]
    site: Any

    def __call__(self, dim: int | None = None) -> Any:
        if self.site in self.numpy_only:
            self.numpy_only.remove(self.site)
        return self.shape if dim is None else self.shape[dim]


def _size(self: Any) -> _SizeOrMethod:
    size = _SizeOrMethod(array_of(self).size)
    size.shape, size.numpy_only, size.site = self.shape, array_of(self).recorder.numpy_only, user_site()
    if _is_required(self, "size"):
        size.numpy_only.append(size.site)
    return size


def _is_required(proxy: Any, name: str) -> bool:
    """Whether the plain function would fail here for want of the attribute, and is not testing for it."""
    doing = instruction_of(sys._getframe(2))
    is_outright = doing.opname in ("LOAD_ATTR", "LOAD_METHOD") and doing.argval == name
    return is_outright and not can_catch(array_of(proxy).recorder.entry)


@functools.cache
def _tensor_class() -> type:
    """A true subclass, since PyTorch's C++ reads whatever passes `isinstance` as a tensor."""
    real = sys.modules["torch"].Tensor

    def only_in_numpy(self: Any, name: str) -> Any:
        if name in _MEMBERS and _is_required(self, name):
            return _MEMBERS[name].__get__(self)
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    members = {name: _refusing(name, name) for name in _REFUSED} | _MEMBERS
    members = {name: members[name] for name in members.keys() - _INDEXING.keys() if hasattr(real, name)}
    members |= dict.fromkeys(("__torch_function__", "__torch_dispatch__"), classmethod(_torch_function))
    members |= _PROTOCOLS | _REAL_CLASS | {"size": property(_size), "__getattr__": only_in_numpy}
    PROXY_CLASSES.add(made := type(f"{MARK}Tensor", (real,), members))
    return made


class _Pair(tuple[Any, Any]):
    """A tensor's `max` or `min` along an axis. Where a pair would be an error, it stands for the values."""

    __slots__ = ()
    values = property(lambda self: tuple.__getitem__(self, 0))
    indices = property(lambda self: tuple.__getitem__(self, 1))

    def __getattr__(self, name: str) -> Any:
        if not _is_required(self.values, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._for_numpy(), name)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, int | np.integer | slice):
            return self._for_numpy()[key]
        array_of(self.values).recorder.ambiguous.append(user_site())
        return super().__getitem__(key)

    def _for_numpy(self) -> Any:
        array_of(self.values).recorder.numpy_only.append(user_site())
        return self.values


@functools.cache
def _pair_class(name: str) -> Any:
    real = getattr(sys.modules["torch"].return_types, name)
    members = _OPERATORS | _PROTOCOLS | {"__class__": property(lambda _: real), "__slots__": ()}
    return type(name, (_Pair,), members)
