import numpy as np

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


def run_each(function, cases, dtype=np.int32):
    """`function(a, b, c)` for each case, as one program each. Its Python function is the reference."""

    @hipsr.kernel
    def each(arguments, results):
        at = arguments + 3 * tl.program_id(0)
        tl.store(results + tl.program_id(0), function(tl.load(at), tl.load(at + 1), tl.load(at + 2)))

    results = np.full(len(cases), -99, np.int64)
    each[(len(cases),)](np.array(cases, dtype), results)
    return results.tolist()
