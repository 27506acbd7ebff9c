"""Kernels, and all that comes with them, go to other processes."""

import copy
import pickle

import cloudpickle
import numpy as np
import pytest
from systems import UNDER_WINE

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl
from hipsr_dsl.ir.diagnostics import Diagnostic, InvalidIR

CONFIGS = [hipsr.Config({"BLOCK": block}) for block in (1, 2)]

SCRIPT = """
import enum, pickle, typing
from hipsr_dsl import Out as Result
from hipsr_dsl.language import constexpr as fixed, sigmoid

class Mode(enum.Enum):
    SLOW, FAST = 1, 2

class Pair(typing.NamedTuple):
    first: int
    second: int

@tl.aggregate
class Box:
    content: tl.tensor

    @hipsr.kernel
    def doubled(self):
        return 2 * self.content

STEP = 0

@tl.constexpr_function
def step():
    return STEP

@hipsr.kernel
def is_even(N: tl.constexpr):
    return True if N == 0 else is_odd(N - 1)

@hipsr.kernel
def is_odd(N: tl.constexpr):
    return False if N == 0 else is_even(N - 1)

@hipsr.kernel
def plain(out: Result):
    count: fixed = step() + Pair(1, 2).second * is_even(4)
    tl.store(out + tl.arange(0, 1), Box(tl.full([count], 1, tl.int32).sum()).doubled() * 2 * sigmoid(0.0))

@hipsr.kernel
def compare(out, MODE: tl.constexpr, HELPER: tl.constexpr):
    tl.store(out, (MODE is Mode.FAST) + 10 * (HELPER is is_odd))

def make(value):
    @hipsr.autotune([hipsr.Config({"BLOCK": n}, pre_hook=lambda named: None) for n in (1, 2)], [])
    @hipsr.heuristics({"EXTRA": lambda named: value})
    @hipsr.kernel
    def made(out, BLOCK: tl.constexpr, EXTRA: tl.constexpr):
        tl.store(out, tl.load(out) + value + EXTRA)
    return made

def run(kernel, *args):
    import numpy
    kernel[(1,)](out := numpy.zeros(1), *args)
    return int(out[0])

def prepare():
    global STEP
    STEP = 2
    text = "@hipsr.kernel\\ndef typed(out):\\n    tl.store(out, 5)"
    exec(text, globals())
    run(tuned := make(10))
    compiled = plain.compile(np.zeros(1))
    open("plain.mlir", "w").write(compiled.asm["hipsr"])
    hipsr.export([compiled], "plain.hipsr")
    kernels = [plain, typed, make(3), tuned, compiled]
    kernels += [hipsr.load_mlir("plain.mlir"), hipsr.load("plain.hipsr").plain]
    os.remove("plain.mlir"), os.remove("plain.hipsr")
    return [(kernel,) for kernel in kernels] + [(compare, Mode.FAST, is_odd)]
"""
EXPECTED = "[8, 5, 6, 20, 8, 8, 8, 11]"


@hipsr.autotune(CONFIGS, [])
@hipsr.kernel
def add_one(out, BLOCK: tl.constexpr):
    tl.store(out, tl.load(out) + 1)


def result_of(kernel, **keywords):
    kernel[(1,)](out := np.zeros(1), **keywords)
    return out[0]


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_what_can_be_imported_goes_by_name(protocol):
    for each in (add_one, add_one.fn, tl.softmax):
        assert pickle.loads(pickle.dumps(each, protocol)) is each


def test_a_process_that_has_neither_the_script_nor_its_cache(python, tmp_path):
    python(SCRIPT + "pickle.dump(prepare()[:-1], open('sent', 'wb'))")
    worker = """
import pickle
def run(kernel):
    kernel[(1,)](out := np.zeros(1))
    return int(out[0])
print([run(*each) for each in pickle.loads(pickle.dumps(pickle.load(open("sent", "rb"))))])
"""
    assert python(worker, HIPSR_CACHE_DIR=str(tmp_path / "other")) == EXPECTED.replace(", 11", "")


POOLS = {
    "multiprocessing": """
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.starmap(run, prepare()))
""",
    "joblib": """
    print(joblib.Parallel(2)(joblib.delayed(run)(*each) for each in prepare()))
""",
    "distributed": """
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, **options) as cluster, distributed.Client(cluster) as client:
        print(client.gather([client.submit(run, *each) for each in prepare()]))
        error = client.submit(lambda: is_odd[(1,)]("text")).exception()
        assert type(error) is hipsr.CompileError and "is_even(N - 1)" in str(error), error
""",
}


@pytest.mark.parametrize("library", POOLS)
def test_a_pool_of_workers(library, python):
    pytest.importorskip(library)
    if library != "multiprocessing" and UNDER_WINE:
        pytest.skip("its workers hang under Wine, with or without this package")
    main = f"\nif __name__ == '__main__':\n    import {library}{POOLS[library]}"
    assert python(SCRIPT + main) == EXPECTED


def test_a_script_s_kernel_that_reads_what_cannot_be_pickled_goes_by_name(python):
    script = """
import pickle, threading
LOCK = threading.Lock()
is_locked = tl.constexpr_function(lambda: LOCK.locked())

@hipsr.kernel
def report(out):
    tl.store(out, is_locked())

print(pickle.loads(pickle.dumps(report)) is report)
"""
    assert python(script) == "True"


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
def test_a_tuner_takes_its_results_along(dumps):
    times = [2, 1]
    tuner = hipsr.autotune(CONFIGS, [], do_bench=lambda *_, **__: times.pop(0))(hipsr.kernel(add_one.base_fn))
    assert result_of(tuner) == 1
    again = pickle.loads(dumps(tuner))
    assert again is not tuner and again.cache == tuner.cache
    assert (result_of(again), again.best_config) == (1, tuner.best_config)


def test_a_compiled_kernel_keeps_its_code_and_can_be_exported(tmp_path):
    compiled = hipsr.kernel(add_one.base_fn).compile(np.zeros(1), BLOCK=1, target="gfx942")
    again = pickle.loads(pickle.dumps(compiled))
    assert (again.id, again.binary, dict(again.asm)) == (compiled.id, compiled.binary, dict(compiled.asm))
    assert "test_workers.py" in again.asm["hipsr+locations"]
    hipsr.export([again], tmp_path / "again.hipsr")
    assert len(hipsr.load(tmp_path / "again.hipsr").add_one.variants) == 2


def test_a_bundle_goes_where_only_numpy_and_msgpack_are(python, tmp_path):
    hipsr.export([add_one[(1,)](np.zeros(1))], tmp_path / "one.hipsr")
    bundle = hipsr.load(tmp_path / "one.hipsr")
    assert result_of(bundle.add_one) == 1
    (tmp_path / "one.hipsr").write_bytes(pickle.dumps([bundle, bundle.add_one]))
    script = """
import pickle
sys.modules.update(iree=None, llvmlite=None, cloudpickle=None)
bundle, kernel = pickle.load(open("one.hipsr", "rb"))
for each in (bundle.add_one, kernel):
    each[(1,)](out := np.zeros(1))
    print(out)
"""
    assert python(script, HIPSR_CACHE_DIR=str(tmp_path / "none")) == "[1.]\n[1.]"


def test_a_copy_of_a_holder_still_launches_and_follows_its_closure(tmp_path):
    @hipsr.heuristics({})
    @hipsr.kernel
    def put(out):
        tl.store(out, value)

    value = 1
    hipsr.export([compiled := put.compile(np.zeros(1))], tmp_path / "put.hipsr")
    held = copy.deepcopy([put, put.fn, compiled, hipsr.load(tmp_path / "put.hipsr")])
    value = 2
    assert list(map(result_of, [*held[:3], held[3].put])) == [2, 2, 2, 1]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda error: pickle.loads(pickle.dumps(error))])
def test_every_exception_keeps_its_type_and_text(clone):
    errors = [InvalidIR(Diagnostic("error", "bad", ())), hipsr.CacheWarning("full")]
    errors += [
        getattr(hipsr, name)("a cause") for name in hipsr.__all__ if name.endswith(("Error", "ources"))
    ]
    for error in errors:
        error.add_note("a note")
        again = clone(error)
        assert (type(again), str(again), vars(again)) == (type(error), str(error), vars(error))


def test_an_error_quotes_source_that_the_receiver_lacks(python, tmp_path):
    script = """
import pickle
source = "@hipsr.kernel\\ndef wrong(out):\\n    tl.store(out, missing)"
exec(source)
try:
    pickle.loads(pickle.dumps(wrong))[(1,)](np.zeros(1))
except hipsr.CompileError as error:
    pickle.dump(error, open("error", "wb"))
"""
    python(script)
    error = pickle.loads((tmp_path / "error").read_bytes())
    assert "line 3, in wrong\n    tl.store(out, missing)\n" in str(error)
