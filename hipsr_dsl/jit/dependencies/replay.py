"""Keeps a kernel current when its compile-time Python may read state that no key can cover.

Such state is a library's, a `ContextVar`'s or a file's. The front end runs once, and its calls of Python are
recorded. Their results join the key, and each launch makes the calls again to compare. The cache keeps the
list of calls, so that a later process can find the entry without the front end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, ModuleType
from typing import Any

from hipsr_dsl.cache import artifacts, keys
from hipsr_dsl.cache.store import SUPPORT, Store
from hipsr_dsl.core import dtypes
from hipsr_dsl.core.artifact import Artifact
from hipsr_dsl.core.signature import Options, Signature
from hipsr_dsl.core.targets import Target
from hipsr_dsl.host.locks import LOCK
from hipsr_dsl.ir import mlir
from hipsr_dsl.ir_builder.builder import Builder, apparent_target_of
from hipsr_dsl.ir_builder.values import tensor
from hipsr_dsl.jit import compilation
from hipsr_dsl.jit.dependencies.call_recording import CallRecorder, HostCall
from hipsr_dsl.jit.dependencies.finder import Dependencies, HiddenState, find_dependencies
from hipsr_dsl.jit.dependencies.introspection import PRIMITIVES
from hipsr_dsl.jit.dependencies.library_state import is_library, is_own, is_stateless
from hipsr_dsl.jit.guards import constant_key, same
from hipsr_dsl.source.function import DeviceFunction

_MOST_TRACES = 16  # For one key. Each is a path through the kernel, or other results along it.

Trace = dict[str, Any]  # "calls", each with the text of its result, and the digest of the "hipsr text".


def find_by_replay(
    function: DeviceFunction, signature: Signature, target: Target, options: Options
) -> tuple[Dependencies, Callable[[], Artifact]]:
    """The key and guards for the present state, and a function that gives the code for that state."""
    start = functools.partial(find_dependencies, function, signature, target, options, False)
    store, found = Store(), start()
    id = keys.id_of(found.key | {"support": "traces"})
    traces = (store.load(SUPPORT, id) or {}).get("traces", [])
    asker = _Asker(target)
    for trace in traces:
        if asker.follow(trace, found) and (entry := compilation.stored_entry(found.key, found.position)):
            return found, functools.partial(artifacts.decode, entry["artifact"])
        found = start()
    with LOCK:
        from hipsr_dsl import compiler

        with mlir.new_context(), mlir.ir.Location.unknown():
            with (recording := CallRecorder()).active():
                module = compiler.build_module(function, signature, target, options.records_steps)
            text = compiler.print_module(module)
    if not (recording.is_complete and found.guards.hold()):  # Another thread may have changed a global.
        found.guards.never_hold()
    if (trace := asker.learn(recording, keys.digest(text), found)) and trace not in traces:
        store.save(SUPPORT, id, {"traces": [trace, *traces][:_MOST_TRACES]})
    return found, functools.partial(compiler.compile_module, module, target, options)


class _Asker(Builder):
    """Makes calls outside the front end. As a builder, it knows the target and fails at all else."""

    def __init__(self, target: Target) -> None:
        self.target, self.apparent_target = target, apparent_target_of(target)

    def ask(self, call: HostCall) -> Any:
        try:
            with self.activate():
                return call.function(*call.args, **call.kwargs)
        except Exception as error:  # It equals no result. The front end will report it.
            return error

    def learn(self, recording: CallRecorder, text_digest: str, found: Dependencies) -> Trace | None:
        """Add the calls to `found`. None if another process could not make them."""
        stored: list[Any] = []
        for call in _distinct(filter(_may_read_state, recording.calls)):
            question = _encode((call.function, call.args, tuple(call.kwargs.items())), found)
            answer = self._add(call, len(stored), found)
            stored.append([question, answer] if question and not call.builds else None)
        found.finish()
        found.key["hipsr text"] = text_digest
        return {"calls": stored, "hipsr text": text_digest} if found.guards.can_hold and all(stored) else None

    def follow(self, trace: Trace, found: Dependencies) -> bool:
        """Add the calls to `found`, as far as they give what they gave."""
        for number, (question, answer) in enumerate(trace["calls"]):
            function, args, keywords = _decode(question, dict(found.labels.values()))
            call = HostCall(function, args, dict(keywords))
            if self._add(call._replace(result=self.ask(call)), number, found) != answer:
                return False
        found.finish()
        found.key["hipsr text"] = trace["hipsr text"]
        return True

    def _add(self, call: HostCall, number: int, found: Dependencies) -> str:
        label = f"call {number + 1}, of {getattr(call.function, '__name__', type(call.function).__name__)}"
        found.add(label, call.result)
        try:
            own = Dependencies()
            own.add_call(call.function, call.args, tuple(call.kwargs.items()))
            own.finish()
            found.guards.include(own.guards)
        except HiddenState:
            if call.builds:
                found.guards.never_hold()
            found.guards.checks.append(lambda: same(self.ask(call), call.result))
        return found.key[label]


def _may_read_state(call: HostCall) -> bool:
    function = call.function
    if isinstance(function, BuiltinFunctionType) and _is_plain(function.__self__):  # As in `name.lower()`.
        is_known = True
    else:
        is_known = function in (getattr, hasattr) or is_library(function) and is_stateless(function)
    return not (is_known and _is_plain((*call.args, *call.kwargs.values())))


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    is_the_language = (
        isinstance(value, tensor | dtypes.dtype) or isinstance(value, ModuleType) and is_own(value)
    )
    return type(value) in PRIMITIVES or is_the_language


def _distinct(calls: Iterable[HostCall]) -> Iterable[HostCall]:
    """An unrolled loop repeats its calls."""
    seen: dict[object, HostCall] = {}
    for call in calls:
        earlier = seen.setdefault(constant_key((call.function, call.args, *call.kwargs.items())), call)
        if earlier is call or not same(earlier.result, call.result):
            yield call


def _encode(value: Any, found: Dependencies) -> Any:
    """Plain data that means the same to every process that has this key, or None."""
    if type(value) in (type(None), bool, float, str, bytes) or type(value) is int and value.bit_length() < 64:
        return ["plain", value]
    if isinstance(value, dtypes.dtype) and value.name in dtypes.BY_NAME:
        return ["dtype", value.name]
    if type(value) is tuple:
        items = [_encode(item, found) for item in value]
        return ["tuple", items] if all(items) else None
    return ["label", found.labels[id(value)][0]] if id(value) in found.labels else None


def _decode(record: Any, labelled: dict[str, object]) -> Any:
    kind, content = record
    if kind == "tuple":
        return tuple(_decode(item, labelled) for item in content)
    return content if kind == "plain" else (dtypes.BY_NAME if kind == "dtype" else labelled)[content]
