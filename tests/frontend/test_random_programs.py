"""Random branches, loops and assignments. Every program must compile, and agree with Python."""

import itertools
import random
import runpy

import pytest
from frontend.scalar_programs import run_each

NAMES = ["a", "b", "c", "d"]


class Writer:
    """All values stay between 0 and 7, but for `trace`, which hashes the path that was taken."""

    def __init__(self, seed):
        self.choice = random.Random(seed).choice

    def expression(self, depth=2, may_assign=True):
        if depth == 0:
            return self.choice([*NAMES, "pair[0]", "pair[1]", "1", "3"])
        first, second = (self.expression(self.choice(range(depth)), may_assign) for _ in range(2))
        skippable = self.expression(depth - 1, may_assign=False)
        forms = [f"({first} + {second} & 7)", f"max({first}, {second})", f"({skippable} if {first} else 2)"]
        return self.choice(forms + [f"({self.choice(NAMES)} := {first})"] * 2 * may_assign)

    def target(self):
        return self.choice([*NAMES, "pair[0]", "pair[1]"])

    def block(self, depth, in_loop):
        lines = []
        for _ in range(self.choice([1, 2, 3])):
            kind = self.choice([self.assignment, *[self.branch, self.loop, self.exit] * (depth > 0)])
            lines += kind(depth, in_loop)
        return [f"    {line}" for line in lines]

    def assignment(self, *_):
        first, second, value = self.target(), self.target(), self.expression()
        forms = [f"{first} = {value}", f"{first} ^= {value}", f"{first}, {second} = {second}, {value}"]
        return [self.choice([*forms, f"trace = trace * 3 + {value} & 65535"])]

    def condition(self):
        return self.choice(["True", "False", *[f"{self.expression()} > {self.choice('123')}"] * 6])

    def branch(self, depth, in_loop):
        other = [self.choice(["else:", f"elif {self.condition()}:"]), *self.block(depth - 1, in_loop)]
        return [f"if {self.condition()}:", *self.block(depth - 1, in_loop), *self.choice([[], other])]

    def loop(self, depth, _):
        headings = [
            [f"for {self.target()} in range({self.expression()} & 3):"],
            [f"for _ in ({self.expression()}, 0):"],
            [f"trips{depth} = 0", f"while trips{depth} < a & 3:", f"    trips{depth} += 1"],
        ]
        return [*self.choice(headings), *self.block(depth - 1, in_loop=True)]

    def exit(self, _, in_loop):
        leave = self.choice([f"return trace + {self.expression()}", *["break", "continue"] * 2 * in_loop])
        return [f"if {self.condition()}:", *self.choice([[], self.block(0, in_loop)]), f"    {leave}"]


@pytest.mark.parametrize("seed", range(60))
def test_a_random_program_agrees_with_python(seed, tmp_path):
    writer = Writer(seed)
    lines = [
        *("import hipsr_dsl as hipsr", "@hipsr.kernel", "def program(a, b, c):"),
        "    d, trace, pair = 1, 0, [b, c]",
        *writer.block(3, in_loop=False),
        *writer.block(3, in_loop=False),
        f"    return trace * 64 + {writer.target()} * 8 + {writer.target()}",
    ]
    (path := tmp_path / "program.py").write_text(source := "\n".join(lines))
    program = runpy.run_path(str(path))["program"]
    cases = list(itertools.product([0, 1, 3, 6], repeat=3))

    assert run_each(program, cases) == [program.fn(*case) for case in cases], source
