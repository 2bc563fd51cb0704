"""What a child printed, in the failure that it ends in."""

import os

import pytest

from warptune.tuner.process.child import Child, Failure, first_ready

CAUSE, LAST = "kernel.py:9:5: error: operand #0 does not dominate this use", "note: Pipeline failed while executing"


class Compiler:
    def build(self, opening):
        body = "    %0 = arith.constant 0 : i32\n" * 5000
        os.write(2, f"{CAUSE}\n{opening}\n{body}}}\n\n{{-#\n  external_resources: {{}}\n#-}}\n{LAST}\n".encode())
        raise Failure("compile_error", "PassManager::run failed")


@pytest.mark.parametrize("opening", ["module {", 'module attributes {"ttg.num-warps" = 4 : i32} {'])
def test_a_compilers_dump_does_not_hide_its_error(opening):
    child = Child(Compiler, "building")
    try:
        child.send(60, "build", opening)
        with pytest.raises(Failure) as raised:
            first_ready([child], None).receive()
    finally:
        child.kill()
    assert raised.value.detail.splitlines() == ["PassManager::run failed", CAUSE, LAST]
