"""Records one operation of a traced function, so that it does what the real one does or is refused."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hipsr_dsl.errors import CompileError, HipsrError, compiler_stage
from hipsr_dsl.tracing.errors import DataError, TraceValueError, error, unsupported
from hipsr_dsl.tracing.frames import can_catch, user_site
from hipsr_dsl.tracing.numpy import checks, op_cache, prims
from hipsr_dsl.tracing.numpy.affine import first_varying
from hipsr_dsl.tracing.numpy.array import TracedArray
from hipsr_dsl.tracing.numpy.inference import Failure, ResultType, SampleCall, ValuesAndIndices
from hipsr_dsl.tracing.numpy.views import dense_strides
from hipsr_dsl.tracing.pytorch import is_tensor_class, is_torch_dtype, numpy_dtype

# With those that take varying sizes, these record the same for any size above 1.
_FOR_ANY_SIZE = {"var", "std", "expand_dims", "moveaxis", "mT", "real", "imag", "softmax", "logsumexp"}


class OpInfo(NamedTuple):
    name: str
    real: Callable[..., Any]
    in_numpy: Callable[..., Any] | None  # Records it as NumPy means it.
    in_torch: Callable[..., Any] | None = None  # If PyTorch's meaning is its own. It first takes the dtype.
    needs_sizes: bool = False  # It makes a view, and its arguments say which by sizes or positions.
    is_operator: bool = False
    only_reads: bool = False  # Any real array among its positional arguments is an operand.
    takes_varying: bool = False  # Its operands' sizes may vary in a loop.
    is_elementwise: bool = False


def dispatch(op: OpInfo, args: Sequence[Any], kwargs: dict[str, Any], arrays: list[TracedArray]) -> Any:
    """`arrays` are the distinct traced ones among the arguments.

    The function may catch an error that the plain one would get too. Any other ends the trace all the same.
    """
    recorder = arrays[0].recorder
    with recorder.lock:
        for array in arrays:
            array.recorder.require_open()
            if array.recorder is not recorder:
                cause = "traced values from two different calls are combined"
                raise array.recorder.refuse(recorder.refuse(error(cause, "Pass both as arguments.")))
        recorder.site = user_site()
        try:
            if recorder.requires_grad and sys.modules["torch"].is_grad_enabled():
                raise unsupported("an operation that needs a gradient")
            if (op.only_reads or "out" in kwargs) and np.ndarray in map(type, args):
                args = [recorder.capture(each) if type(each) is np.ndarray else each for each in args]
                arrays = [*dict.fromkeys(arrays + [each for each in args if type(each) is TracedArray])]
            recorder.has_used_sizes |= (
                not op.takes_varying and op.name.rpartition(".")[2] not in _FOR_ANY_SIZE
            )
            for array in arrays if recorder.loops and not op.takes_varying else ():
                if (size := first_varying(array.shape)) is not None:
                    size.give_up(f"{op.name} is given an array whose size varies with it")
            key = (
                None
                if checks.policy() or recorder.loops
                else op_cache.key_for(op.real, args, kwargs, recorder)
            )
            if key and (result := op_cache.lookup(key, recorder)) is not None:
                return result
            with compiler_stage(f"tracing {op.name}"):
                result = _record_checked(op, args, kwargs, arrays, key)
        except HipsrError as refusal:
            recorder.refuse(refusal, arrays)
            raise
    if type(result) is Failure:
        raise result.problem
    return result


def _record_checked(
    op: OpInfo, args: Sequence[Any], kwargs: dict[str, Any], arrays: list[TracedArray], key: Any
) -> Any:
    recorder = arrays[0].recorder
    recorder.added, recorder.computed, recorder.required = [], [], []
    noted = len(recorder.numpy_only), len(recorder.ambiguous)
    result, is_torch = _record(op, args, kwargs, arrays)
    if type(result) is Failure:
        return result
    is_scalar = op.is_operator and all(issubclass(each.kind, np.generic) for each in arrays)
    if tests := checks.tests_for(recorder, is_torch, is_scalar):
        problem = checks.schedule(recorder, tests)
        return Failure(problem) if problem else result
    if key and not recorder.has_evaluated and noted == (len(recorder.numpy_only), len(recorder.ambiguous)):
        op_cache.insert(key, result, arrays)
    return result


def _record(
    op: OpInfo, args: Sequence[Any], kwargs: dict[str, Any], arrays: list[TracedArray]
) -> tuple[Any, bool]:
    """The result or a `Failure`, and whether PyTorch would have computed it."""
    if op.needs_sizes and len(arrays) > 1:
        raise unsupported(f"{op.name} with sizes that are an array's values", "Use Python's integers.")
    recorder, sample = arrays[0].recorder, SampleCall(op.real, args, kwargs, arrays)
    expected = sample.infer(op.needs_sizes)
    implementation: Any = op.in_numpy
    is_torch, tensor_class = False, None
    if sample.has_tensors and type(expected) is not Failure:
        for pair in (each for each in (*args, *kwargs.values()) if type(each) is ValuesAndIndices):
            cause = f"a tensor's {pair.name} along an axis is a pair, of values and indices"
            raise error(cause, f"Take its .values, or use np.{pair.name}(x, axis).")
        is_mixed = op.is_operator and any(map(_is_ndarray, args))  # NumPy then computes it.
        if op.in_torch and not is_mixed:
            first = expected[0] if type(expected) is list else expected
            implementation, is_torch = functools.partial(op.in_torch, first and first.dtype), True
    elif sample.has_tensors and implementation and not can_catch(recorder.entry):
        # PyTorch has no such call, so this is NumPy's code that was given tensors.
        if any(is_tensor_class(each.kind) for each in arrays):
            tensor_class = sys.modules["torch"].Tensor
        args, kwargs = [*map(_for_numpy, args)], {name: _for_numpy(each) for name, each in kwargs.items()}
        sample = SampleCall(op.real, args, kwargs, arrays, as_numpy=True)
        if type(expected := sample.infer(op.needs_sizes)) is not Failure:
            recorder.numpy_only.append(recorder.site)
    if type(expected) is Failure:
        return _library_error(op, sample, None), False
    try:
        result = implementation(*map(_detached, args), **kwargs)
    except DataError as found:
        return Failure(found.args[0]), False
    except Exception as problem:
        return _library_error(op, sample, problem), False
    return _conform(result, expected, arrays, tensor_class, op), is_torch


def _for_numpy(operand: Any) -> Any:
    if type(operand) is ValuesAndIndices:
        return operand.values
    return numpy_dtype(operand) if is_torch_dtype(operand) else operand


def _is_ndarray(operand: Any) -> bool:
    return issubclass(operand.kind if type(operand) is TracedArray else type(operand), np.ndarray)


def _detached(operand: Any) -> Any:
    """A NumPy scalar has no memory to share with a view."""
    is_scalar = type(operand) is TracedArray and issubclass(operand.kind, np.generic)
    return TracedArray(operand.value, operand.kind) if is_scalar else operand


def _library_error(op: OpInfo, sample: SampleCall, ours: Exception | None) -> Failure:
    """The error that the plain function would get. If it would get none, `ours` ends the trace."""
    if type(ours) is not CompileError and type(theirs := sample.run(is_small=False)) is Failure:
        if type(theirs.problem) is not ValueError:
            return theirs
        is_worded = type(ours) is TraceValueError  # Ours then names the shapes as the user has them.
        return Failure(ours if ours and is_worded else error(str(theirs.problem), kind=TraceValueError))
    if type(ours) is IndexError:  # No sample has the real indices.
        return Failure(ours)
    # These are how Python and NumPy reject an argument or a dtype that the implementation has no case for.
    if ours is None or isinstance(ours, TypeError | OverflowError) and not isinstance(ours, CompileError):
        raise unsupported(f"{op.name} with these arguments", str(ours or "").split("() ")[-1])
    raise ours


def _conform(
    result: Any, expected: Any, arrays: list[TracedArray], tensor_class: type | None, op: OpInfo
) -> Any:
    """Give what was recorded the type that was inferred."""
    if type(expected) is ResultType and type(result) is TracedArray and len(expected.order) == result.ndim:
        if expected.same_as is not None:
            return arrays[expected.same_as]
        kind = tensor_class or expected.kind
        if result.dtype != expected.dtype:
            result = _converted(result, expected, op)
        elif expected.view_of is not None and result.value == arrays[expected.view_of].value:
            result = arrays[expected.view_of]  # As from a conversion to an equivalent dtype.
        is_view = any(result.root is each.root for each in arrays) or result.is_read_only
        if is_view and not issubclass(kind, np.generic) and result.root.is_swapped == expected.is_swapped:
            result = result.view() if result in arrays else result
            result.kind = kind
            return result
        strides = dense_strides(result.shape, expected.order)
        return TracedArray(result.value, kind, strides, expected.is_swapped)
    if type(expected) is list and type(result) is ValuesAndIndices:
        values, indices = _conform([*result[:2]], expected, arrays, tensor_class, op)
        return ValuesAndIndices(values, indices, result.name)
    if type(expected) is list and type(result) in (tuple, list) and len(result) == len(expected):
        pairs = zip(result, expected, strict=True)
        return type(result)(_conform(*each, arrays, tensor_class, op) for each in pairs)
    if (
        expected is None and result is None or type(result) is np.ndarray
    ):  # It is an `out` that is not traced.
        return result
    raise unsupported(f"{op.name} with these arguments")


def _converted(result: TracedArray, expected: ResultType, op: OpInfo) -> TracedArray:
    # PyTorch makes bytes of the bools that a ufunc gives for a tensor.
    is_byte_mask = result.dtype == np.bool_ and is_tensor_class(expected.kind)
    if expected.dtype is None or not (is_byte_mask or np.can_cast(expected.dtype, result.dtype)):
        raise unsupported(f"{op.name} with these dtypes", "Convert the operands first.")
    result.recorder.has_byte_masks |= is_byte_mask
    return TracedArray(prims.convert(result.value, expected.dtype))
