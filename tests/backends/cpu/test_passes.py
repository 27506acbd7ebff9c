"""Each of the CPU's passes, on IR text. `ir_text.check` explains the diffs."""

import pytest
from backends import ir_text
from backends.ir_text import after, only_if, read

import hipsr_dsl as hipsr
from hipsr_dsl.backends.cpu.dot.dead_rows import drop_dead_rows
from hipsr_dsl.backends.cpu.dot.lowering import lower_dots
from hipsr_dsl.backends.cpu.dot.packing_cache import cache_packed_operands
from hipsr_dsl.backends.cpu.dot.unpacked import leave_operands_unpacked
from hipsr_dsl.backends.cpu.dot.vectors import multiply_vectors
from hipsr_dsl.backends.cpu.passes.fusion import fuse_nests
from hipsr_dsl.backends.cpu.passes.in_place import update_in_place
from hipsr_dsl.backends.cpu.passes.interleaving import interleave_joins, merge_strided_stores
from hipsr_dsl.backends.cpu.passes.materialise import (
    bound_lazy_depth,
    materialise_expensive,
    materialise_overwritten_loads,
    materialise_required,
)
from hipsr_dsl.backends.cpu.passes.private_sums import privatise_sums
from hipsr_dsl.backends.cpu.passes.reduce_in_loops import reduce_in_loops
from hipsr_dsl.backends.cpu.passes.scratch import allocate_scratch
from hipsr_dsl.backends.cpu.passes.sorts import lower_sorts
from hipsr_dsl.backends.cpu.passes.vector_axes import choose_vector_axes
from hipsr_dsl.core.targets import find_target

AVX2 = find_target("x86-64-v3")
PRELUDE = """
    %zero = constant {value=0} -> i32
    %one = constant {value=1} -> i32
    %true = constant {value=1} -> i1
    %i = iota -> i32[256]
    %all = constant {value=1} -> i1[256]
    %zeros = constant {value=0.0} -> f32[256]

    %line = iota -> i32[16]
    %columns = broadcast %line -> i32[16, 16]
    %rows = transpose %columns {permutation=(1, 0)} -> i32[16, 16]
    %width = constant {value=16} -> i32[16, 16]
    %starts = arith.muli %rows, %width -> i32[16, 16]
    %ij = arith.addi %starts, %columns -> i32[16, 16]
    %all2 = constant {value=1} -> i1[16, 16]
    %zeros2 = constant {value=0.0} -> f32[16, 16]
"""
MICROKERNEL = "microkernel='fma', block=RegisterBlock(rows=6, vectors=2, lanes=8)"


@pytest.fixture
def vector_width():
    """These tests name their target, so once is enough."""


def check(run_pass, diff, aliases=""):
    ir_text.check(run_pass, AVX2, PRELUDE + diff, aliases)


def atomic(semantics):
    return f"%old = atomic_rmw %flag, %zero, %true, %one {{kind='add', sem='{semantics}'}} -> i32"


def reduction(kind, tile, sign, name):
    combine = {"add": "addf", "mul": "mulf"}.get(kind, kind)
    return f"""
        {sign} %{name} = reduce %{tile} {{axis=0, kind='{kind}'}} -> f32
        {sign} block(%left: f32, %right: f32) {{
        {sign}   %both = arith.{combine} %left, %right -> f32
        {sign}   yield %both
        {sign} }}"""


@pytest.mark.parametrize(
    ("kind", "first", "peek", "moves"),
    [
        ("add", 0.0, "", True),
        ("maximumf", 3.0, "", True),
        ("maximumf", -0.0, "", True),  # With no trips, this is the result, sign and all.
        ("add", 1.0, "", False),  # It would count once, not 256 times.
        ("mul", 2.0, "", False),
        ("add", 0.0, "store %y, %i, %all, %tile", False),
    ],
)
def test_reduce_in_loops(kind, first, peek, moves):
    combine = {"add": "addf", "mul": "mulf"}.get(kind, kind)
    diff = f"""
          %first = constant {{value={first}}} -> f32[256]
        - %last = for %zero, %n, %one, %first -> f32[256]
        - block(%k: i32, %tile: f32[256]) {{
        + %start = constant {{value={first}}} -> f32
        + %total = for %zero, %n, %one, %start -> f32
        + block(%k: i32, %number: f32) {{
            {peek}
            %a = load %x, %i, %all, %zeros -> f32[256]
        -   %next = arith.{combine} %tile, %a -> f32[256]
            {reduction(kind, "a", "+", "part")}
        +   %next = arith.{combine} %number, %part -> f32
            yield %next
          }}
          {reduction(kind, "last", "-", "total")}
          store %y, %zero, %true, %total"""
    check(reduce_in_loops, only_if(moves, diff))


@pytest.mark.parametrize(("shape", "reorders"), [("16, 16", True), ("1, 256", False)])
def test_materialise_required_stores_what_a_reshape_reorders(shape, reorders):
    diff = f"""
          %a = load %x, %i, %all, %zeros -> f32[256]
        - %b = reshape %a -> f32[{shape}]
        + %stored = cpu.materialise %a {{vector_axis=0}} -> f32[256]
        + %b = cpu.reinterpret %stored -> f32[{shape}]"""
    check(materialise_required, only_if(reorders, diff))


def test_materialise_required_stores_carried_tiles_but_not_one_that_stays_or_a_scalar():
    diff = """
        - %r, %s, %t = for %zero, %n, %one, %zeros, %i, %n -> f32[256], i32[256], i32
        + %first = cpu.materialise %zeros {vector_axis=0} -> f32[256]
        + %second = cpu.materialise %i {vector_axis=0} -> i32[256]
        + %r, %s, %t = for %zero, %n, %one, %first, %second, %n -> f32[256], i32[256], i32
          block(%k: i32, %changes: f32[256], %stays: i32[256], %scalar: i32) {
            %next = arith.negf %changes -> f32[256]
        -   yield %next, %stays, %k
        +   %stored = cpu.materialise %next {vector_axis=0} -> f32[256]
        +   yield %stored, %stays, %k
          }"""
    check(materialise_required, diff)


def test_lower_dots_packs_lazy_operands_and_stores_a_loaded_addend():
    diff = f"""
          %a = arith.truncf %zeros2 -> f16[16, 16]
        + %wide = arith.extf %a -> f32[16, 16]
        + %left = cpu.pack %wide -> f32[16, 16]
          %b = load %x, %ij, %all2, %zeros2 -> f32[16, 16]
        + %right = cpu.pack %b {{vector_axis=1, panel=16}} -> f32[16, 16]
          %c = load %y, %ij, %all2, %zeros2 -> f32[16, 16]
        - %d = dot %a, %b, %c -> f32[16, 16]
        + %addend = cpu.materialise %c {{vector_axis=1}} -> f32[16, 16]
        + %d = cpu.microkernel %left, %right, %addend {{{MICROKERNEL}}} -> f32[16, 16]"""
    check(lower_dots, diff)


def test_lower_dots_reads_a_stored_left_operand_where_it_is():
    diff = f"""
          %a = cpu.materialise %zeros2 -> f32[16, 16]
        - %d = dot %a, %a, %zeros2 -> f32[16, 16]
        + %right = cpu.pack %a {{vector_axis=1, panel=16}} -> f32[16, 16]
        + %d = cpu.microkernel %a, %right, %zeros2 {{{MICROKERNEL}}} -> f32[16, 16]"""
    check(lower_dots, diff)


def test_lower_dots_refuses_to_narrow_an_operand():
    body = "%a = arith.extf %zeros2 -> f64[16, 16]\n%d = dot %a, %a, %zeros2 -> f32[16, 16]"
    program = read(PRELUDE + body)
    with pytest.raises(hipsr.CompileError, match=r"f64\[16, 16\] cannot give f32"):
        lower_dots(program, AVX2)


@pytest.mark.parametrize(("depth", "is_cut"), [(48, False), (49, True)])
def test_bound_lazy_depth(depth, is_cut):
    chain = "\n".join(f"%v{each + 1} = arith.negf %v{each} -> f32[256]" for each in range(1, depth))
    diff = f"""
          %v1 = constant {{value=1.0}} -> f32[256]
          {chain}
        - store %y, %i, %all, %v{depth}
        + %stored = cpu.materialise %v{depth} -> f32[256]
        + store %y, %i, %all, %stored"""
    check(bound_lazy_depth, only_if(is_cut, diff))


@pytest.mark.parametrize(
    ("name", "users", "is_stored"),
    [("math.sqrt", 2, True), ("math.sqrt", 1, False), ("arith.negf", 2, False)],
)
def test_materialise_expensive_stores_what_is_costly_and_used_twice(name, users, is_stored):
    diff = f"""
          %a = {name} %zeros -> f32[256]
        + %stored = cpu.materialise %a -> f32[256]
    """
    stores = "- store %y, %i, %all, %a\n+ store %y, %i, %all, %stored\n" * users
    check(materialise_expensive, only_if(is_stored, diff + stores))


@pytest.mark.parametrize(
    ("shape", "rows", "is_stored"), [("1, 16", 16, True), ("1, 16", 8, False), ("16, 1", 16, True)]
)
def test_materialise_expensive_stores_a_widened_row_or_column_that_many_share(shape, rows, is_stored):
    diff = f"""
          %narrow = constant {{value=1.0}} -> bf16[{shape}]
          %row = arith.extf %narrow -> f32[{shape}]
        + %stored = cpu.materialise %row -> f32[{shape}]
        - %spread = broadcast %row -> f32[{rows}, 16]
        + %spread = broadcast %stored -> f32[{rows}, 16]
          %copy = cpu.materialise %spread -> f32[{rows}, 16]"""
    check(materialise_expensive, only_if(is_stored, diff))


def test_materialise_expensive_counts_a_loop_as_many_users():
    diff = """
          %a = math.sqrt %zeros -> f32[256]
        + %stored = cpu.materialise %a -> f32[256]
          for %zero, %n, %one
          block(%k: i32) {
        -   store %y, %i, %all, %a
        +   store %y, %i, %all, %stored
          }"""
    check(materialise_expensive, diff)


@pytest.mark.parametrize(
    ("attributes", "between", "is_stored"),
    [
        ("", "store %p, %i, %all, %zeros", True),
        ("", "store %q, %i, %all, %zeros", True),
        ("", "store %y, %i, %all, %zeros", False),
        ("", "for %zero, %n, %one\nblock(%k: i32) {\nstore %q, %i, %all, %zeros\n}", True),
        ("", atomic("release"), True),
        ("", atomic("acquire"), False),
        ("", "barrier", True),
        ("", "store %flag, %zero, %true, %one {cache_modifier='.wt'}", True),
        ("volatile=True", "", True),
        ("cache_modifier='.cv'", "", True),
    ],
)
def test_materialise_overwritten_loads(attributes, between, is_stored):
    diff = f"""
          %a = load %p, %i, %all, %zeros {{{attributes}}} -> f32[256]
        + %stored = cpu.materialise %a -> f32[256]
          {between}
        - store %y, %i, %all, %a
        + store %y, %i, %all, %stored"""
    check(materialise_overwritten_loads, only_if(is_stored, diff))


@pytest.mark.parametrize(
    ("offsets", "base", "is_stored"),
    [("addi", "p", False), ("addi", "q", True), ("remsi", "p", True), ("muli", "p", True)],
)
def test_a_load_stays_lazy_in_its_own_store_only_if_no_address_repeats(offsets, base, is_stored):
    diff = f"""
          %ns = broadcast %n -> i32[256]
          %at = arith.{offsets} %i, %ns -> i32[256]
          %a = load %p, %at, %all, %zeros -> f32[256]
        - store %{base}, %at, %all, %a
        + %stored = cpu.materialise %a -> f32[256]
        + store %{base}, %at, %all, %stored"""
    check(materialise_overwritten_loads, only_if(is_stored, diff))


def test_choose_vector_axes_follows_the_addresses():
    diff = """
          %ji = transpose %ij {permutation=(1, 0)} -> i32[16, 16]
          %a = load %x, %ji, %all2, %zeros2 -> f32[16, 16]
        - store %y, %ji, %all2, %a
        + store %y, %ji, %all2, %a {vector_axis=0}"""
    check(choose_vector_axes, diff)


def test_choose_vector_axes_transposes_a_tile_that_is_needed_both_ways():
    diff = """
          %a = load %x, %ij, %all2, %zeros2 -> f32[16, 16]
          %t = transpose %a {permutation=(1, 0)} -> f32[16, 16]
        - store %y, %ij, %all2, %t
        + %stored = cpu.materialise %t {vector_axis=0} -> f32[16, 16]
        + %transposed = cpu.transpose %stored {vector_axis=1, source_axis=0} -> f32[16, 16]
        + store %y, %ij, %all2, %transposed {vector_axis=1}"""
    check(choose_vector_axes, diff)


def test_choose_vector_axes_gathers_where_no_square_divides_the_tile():
    diff = """
          %at = slice %ij {offsets=(0, 0)} -> i32[6, 6]
          %mask = constant {value=1} -> i1[6, 6]
          %fill = constant {value=0.0} -> f32[6, 6]
          %a = load %x, %at, %mask, %fill -> f32[6, 6]
          %t = transpose %a {permutation=(1, 0)} -> f32[6, 6]
        - store %y, %at, %mask, %t
        + store %y, %at, %mask, %t {vector_axis=1}"""
    check(choose_vector_axes, diff)


@pytest.mark.parametrize(
    ("update", "later", "is_copied"),
    [
        ("arith.negf %tile", "", False),
        ("arith.negf %tile", "store %y, %ij, %all2, %stored", False),
        ("arith.negf %tile", "store %y, %ij, %all2, %next", True),  # Being lazy, it reads the old tile.
        ("transpose %tile {permutation=(1, 0)}", "", True),
        ("gather %tile, %rows {axis=1}", "", True),
    ],
)
def test_update_in_place_copies_a_tile_whose_old_elements_are_still_needed(update, later, is_copied):
    diff = f"""
          %first = cpu.materialise %zeros2 {{vector_axis=1}} -> f32[16, 16]
          %last = for %zero, %n, %one, %first -> f32[16, 16]
          block(%k: i32, %tile: f32[16, 16]) {{
            %next = {update} -> f32[16, 16]
            %stored = cpu.materialise %next {{vector_axis=1}} -> f32[16, 16]
            {later}
        -   yield %stored
        +   %copy = cpu.materialise %stored {{vector_axis=1}} -> f32[16, 16]
        +   yield %copy
          }}"""
    check(update_in_place, only_if(is_copied, diff))


@pytest.mark.parametrize(
    ("base", "axis", "between", "stays"),
    [
        ("x", 1, "", True),
        ("x", 1, "store %y, %i, %all, %zeros", True),
        ("x", 0, "", False),
        ("p", 1, "store %q, %i, %all, %zeros", False),
        ("x", 1, atomic("release"), False),
    ],
)
def test_leave_operands_unpacked(base, axis, between, stays):
    diff = f"""
          %a = load %{base}, %ij, %all2, %zeros2 -> f32[16, 16]
        - %left = cpu.pack %a {{vector_axis={axis}}} -> f32[16, 16]
        + %left = cpu.pack %a {{vector_axis={axis}, may_stay_unpacked=True}} -> f32[16, 16]
          %right = cpu.pack %zeros2 {{vector_axis=1, panel=16}} -> f32[16, 16]
          {between}
          %d = cpu.microkernel %left, %right, %zeros2 {{{MICROKERNEL}}} -> f32[16, 16]"""
    check(leave_operands_unpacked, only_if(stays, diff))


@pytest.mark.parametrize(
    ("unpacked", "later", "batch", "kept_left", "kept_right"),
    [
        (False, "", 16, 4096, 4096),
        (False, "store %q, %i, %all, %zeros", 16, 4096, 0),
        (False, "store %y, %ij, %all2, %next", 1, 4096, 4096),
        (False, atomic("acquire") + "\nstore %flag, %one, %true, %old", 16, 0, 0),
        (True, "", 16, 0, 4096),
        (True, atomic("release"), 1, 0, 4096),
    ],
)
def test_cache_packed_operands(unpacked, later, batch, kept_left, kept_right):
    left, right = f"vector_axis=1, may_stay_unpacked={unpacked}", "vector_axis=1, panel=16"
    diff = f"""
          %first = cpu.materialise %zeros2 {{vector_axis=1}} -> f32[16, 16]
          %last = for %zero, %n, %one, %first -> f32[16, 16]
          block(%k: i32, %sum: f32[16, 16]) {{
            %a = load %x, %ij, %all2, %zeros2 -> f32[16, 16]
            %b = load %p, %ij, %all2, %zeros2 -> f32[16, 16]
        -   %left = cpu.pack %a {{{left}}} -> f32[16, 16]
        -   %right = cpu.pack %b {{{right}}} -> f32[16, 16]
        -   %next = cpu.microkernel %left, %right, %sum {{{MICROKERNEL}}} -> f32[16, 16]
        +   %left = cpu.pack %a {{{left}, slots=Slots(ring={batch}, kept={kept_left})}} -> f32[16, 16]
        +   %right = cpu.pack %b {{{right}, slots=Slots(ring={batch}, kept={kept_right})}} -> f32[16, 16]
        +   %next = cpu.microkernel %left, %right, %sum {{{MICROKERNEL}, batch={batch}}} -> f32[16, 16]
            {later}
            yield %next
          }}"""
    check(cache_packed_operands, diff)


@pytest.mark.parametrize(
    ("data", "attributes", "nest"),
    [
        ("arith.negf %stored", "", 0),
        ("load %y, %i, %all, %zeros", "", 0),
        ("load %q, %i, %all, %zeros", "", 1),
        ("gather %stored, %i {axis=0}", "", 1),
        ("arith.negf %stored", "cache_modifier='.wt', ", 1),
    ],
)
def test_fuse_nests_keeps_apart_what_needs_the_first_loop_finished(data, attributes, nest):
    diff = f"""
        - %stored = cpu.materialise %zeros {{vector_axis=0}} -> f32[256]
        - store %p, %i, %all, %stored {{vector_axis=0}}
        + %stored = cpu.materialise %zeros {{vector_axis=0, nest=0}} -> f32[256]
        + store %p, %i, %all, %stored {{vector_axis=0, nest=0}}
          %a = {data} -> f32[256]
        - store %y, %i, %all, %a {{{attributes}vector_axis=0}}
        + store %y, %i, %all, %a {{{attributes}vector_axis=0, nest={nest}}}"""
    check(fuse_nests, diff)


@pytest.mark.parametrize(
    ("scalar", "moves"),
    [
        ("%s = arith.divsi %n, %zero -> i32", True),
        ("%s = load %flag, %zero, %true, %zero -> i32", True),
        ("%s = load %flag, %zero, %true, %zero {volatile=True} -> i32", False),
        ("%s = load %q, %zero, %true, %zero -> i32", False),
        ("store %flag, %zero, %true, %one {cache_modifier='.wt'}", False),
        (atomic("relaxed"), False),
    ],
)
def test_fuse_nests_moves_scalar_work_out_of_the_way(scalar, moves):
    first = "store %p, %i, %all, %zeros {vector_axis=0, nest=0}"
    diff = f"""
        - store %p, %i, %all, %zeros {{vector_axis=0}}
        - {scalar}
        - store %y, %i, %all, %zeros {{vector_axis=0}}
        + {scalar if moves else first}
        + {first if moves else scalar}
        + store %y, %i, %all, %zeros {{vector_axis=0, nest={int(not moves)}}}"""
    check(fuse_nests, diff)


@pytest.mark.parametrize(("in_loop", "offset"), [(False, 0), (True, 1088)])
def test_allocate_scratch_reuses_a_tiles_space_unless_a_loop_will_read_it_again(in_loop, offset):
    opening, closing = ("for %zero, %n, %one\nblock(%k: i32) {", "}") if in_loop else ("", "")
    diff = f"""
        - %a = cpu.materialise %zeros {{vector_axis=0, nest=0}} -> f32[256]
        + %a = cpu.materialise %zeros {{vector_axis=0, nest=0}} -> f32[256] in first
          {opening}
          store %y, %i, %all, %a {{vector_axis=0, nest=1}}
        - %b = cpu.materialise %zeros {{vector_axis=0, nest=2}} -> f32[256]
        + %b = cpu.materialise %zeros {{vector_axis=0, nest=2}} -> f32[256] in second
          store %y, %i, %all, %b {{vector_axis=0, nest=3}}
          {closing}"""
    check(allocate_scratch, diff, f"first = Scratch(offset=0)\nsecond = Scratch(offset={offset})")


def test_allocate_scratch_gives_none_to_a_tile_that_only_its_own_nest_reads():
    body = """
        %a = cpu.materialise %zeros {vector_axis=0, nest=0} -> f32[256]
        store %y, %i, %all, %a {vector_axis=0, nest=0}"""
    assert "Scratch" not in after(allocate_scratch, AVX2, read(PRELUDE + body))


@pytest.mark.parametrize(
    ("base", "other", "is_private"),
    [
        ("%y", "", True),
        ("%y", "store %p, %i, %all, %zeros", True),
        ("%y", atomic("acq_rel"), True),  # It is gathered too, and merged after.
        ("%y", "%seen = load %y, %i, %all, %zeros -> f32[256]", False),
        ("%p", "store %q, %i, %all, %zeros", False),
        ("%y", atomic("release").replace("'add'", "'xchg'"), False),  # It would overtake the sums.
        ("%y", "barrier\nstore %p, %i, %all, %zeros", False),
        ("%y", atomic("relaxed") + "\nstore %flag, %one, %true, %old", False),
    ],
)
def test_privatise_sums(base, other, is_private):
    program = read(
        f"{PRELUDE}%sum = atomic_rmw {base}, %i, %all, %zeros {{kind='fadd'}} -> f32[256]\n{other}"
    )

    assert ("kind='fadd', private=True" in after(privatise_sums, AVX2, program)) == is_private


@pytest.mark.parametrize(
    ("distance", "between", "merges"),
    [
        (1, "", True),
        (1, "store %p, %i, %all, %zeros", True),
        (3, "", False),
        (1, "%seen = load %y, %i, %all, %zeros -> f32[256]", False),
        (1, atomic("release"), False),
    ],
)
def test_merge_strided_stores(distance, between, merges):
    diff = f"""
        %two = constant {{value=2}} -> i32[256]
        %distance = constant {{value={distance}}} -> i32[256]
        %ones = constant {{value=1.0}} -> f32[256]
        %even = arith.muli %i, %two -> i32[256]
        %odd = arith.addi %even, %distance -> i32[256]
        - store %y, %odd, %all, %ones
        {between}
        - store %y, %even, %all, %zeros
        + cpu.store_fields %y, %even, %all, %zeros, %ones"""
    check(merge_strided_stores, only_if(merges, diff))


@pytest.mark.parametrize(("rows", "count", "gathers"), [(128, 2, 2), (64, 4, 4), (32, 8, 0)])
def test_interleave_joins(rows, count, gathers):
    program = read(f"""{PRELUDE}
        %first = reshape %all -> i1[{rows}, {count}]
        %either = reshape %zeros -> f32[{rows}, {count}]
        %joined = arith.select %first, %either, %either -> f32[{rows}, {count}]
        %flat = reshape %joined -> f32[256]""")

    assert after(interleave_joins, AVX2, program).count("gather") == gathers


def test_lower_sorts():
    check(
        lower_sorts,
        """
        %keys = slice %ij {offsets=(0, 0)} -> i32[12, 16]
        - %least = sort %keys {axis=0} -> i32[3, 16]
        + %turned = transpose %keys {permutation=(1, 0)} -> i32[16, 12]
        + %stored = cpu.materialise %turned {vector_axis=1} -> i32[16, 12]
        + %sorted = cpu.sort_rows %stored {descending=False, wanted=3} -> i32[16, 16]
        + %first = slice %sorted {offsets=(0, 0)} -> i32[16, 3]
        + %least = transpose %first {permutation=(1, 0)} -> i32[3, 16]""",
    )


@pytest.mark.parametrize(
    ("index", "limit", "then", "heights"),
    [
        ("%rows", 3, "", [3]),
        ("%shifted", 1, "", [16, 1]),  # Unless %n is negative.
        ("%rows", 9, "", [16]),
        ("%columns", 3, "", [16]),
        (
            "%rows",
            3,
            "%again = dot %zeros2, %product, %zeros2 -> f32[16, 16]",
            [16, 16],
        ),  # It sums over the rows.
    ],
)
def test_drop_dead_rows(index, limit, then, heights):
    program = read(f"""{PRELUDE}
        %shift = broadcast %n -> i32[16, 16]
        %shifted = arith.addi %rows, %shift -> i32[16, 16]
        %limit = constant {{value={limit}}} -> i32[16, 16]
        %mask = arith.cmpi {index}, %limit {{predicate='slt'}} -> i1[16, 16]
        %product = dot %zeros2, %zeros2, %zeros2 -> f32[16, 16]
        store %y, %ij, %mask, %product
        {then}""")
    after(drop_dead_rows, AVX2, program)

    assert [dot.result.shape[0] for dot in program.body.walk("dot")] == heights


@pytest.mark.parametrize(("rows", "columns", "axes"), [(1, 16, [0]), (16, 1, [1]), (2, 16, [])])
def test_multiply_vectors(rows, columns, axes):
    program = read(f"""
        %left = constant {{value=1.0}} -> f16[{rows}, 8]
        %right = constant {{value=1.0}} -> f16[8, {columns}]
        %addend = constant {{value=1.0}} -> f32[{rows}, {columns}]
        %product = dot %left, %right, %addend -> f32[{rows}, {columns}]""")
    text = after(multiply_vectors, AVX2, program)

    assert [axis for axis in (0, 1) if f"{{axis={axis}, kind='add'}}" in text] == axes
    assert ("dot" in text) == (not axes)
