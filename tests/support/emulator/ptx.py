"""Interprets the scalar part of inline PTX, for one warp. What reaches beyond registers is left to the caller."""

import re
from functools import cache

_WORD = 2**32 - 1
_STATEMENT = re.compile(r"(?:(\w+):\s*)?(?:@(!?)(\w+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+")


def _signed(word):
    return word - (word >> 31 << 32)


_ARITHMETIC = {
    "mov.u32": lambda a: a,
    "mov.b32": lambda a: a,
    "add.u32": lambda a, b: a + b,
    "add.s32": lambda a, b: a + b,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "mul.lo.u32": lambda a, b: a * b,
    "and.b32": lambda a, b: a & b,
    "xor.b32": lambda a, b: a ^ b,
    "bfe.u32": lambda a, first, count: a >> first & (1 << count) - 1,
    "min.u32": min,
    "max.s32": lambda a, b: max(_signed(a), _signed(b)),
    "shl.b32": lambda a, b: a << b,
    "shr.u32": lambda a, b: a >> b,
    "mapa.shared::cluster.u32": lambda address, rank: address & 0xFFFFFF | rank << 24,
    "setp.eq.s32": lambda a, b: a == b,
    "setp.ne.u32": lambda a, b: a != b,
    "setp.ne.and.u32": lambda a, b, also: a != b and also,
    "redux.sync.max.u32": lambda a, lanes: a,
    "shfl.sync.idx.b32": lambda a, lane, last, lanes: a,  # the warp's first lane stands for all
}


@cache
def parsed(text):
    """The statements, and the place of each label."""
    statements, labels = [], {}
    for source in text.strip().removeprefix("{").removesuffix("}").split(";"):
        if last := re.fullmatch(r"\s*(?:(\w+):)?\s*", source):
            labels[last[1]] = len(statements)
            continue
        label, negated, guard, name, operands = _STATEMENT.fullmatch(source.strip()).groups()
        labels[label] = len(statements)
        statements.append((guard, bool(negated), name, _OPERAND.findall(operands)))
    return statements, labels


class Warp:
    """`registers` starts with the operands, as `$0`, and with the symbols that the text names."""

    def __init__(self, registers, instruction):
        self.registers = {name: number & _WORD for name, number in registers.items()}
        self._instruction = instruction

    def read(self, operand):
        if operand.startswith("["):
            return sum(self.read(term.strip()) for term in operand[1:-1].split("+"))
        return int(operand) & _WORD if operand.lstrip("-").isdigit() else self.registers[operand]

    def run(self, text):
        (statements, labels), place = parsed(text), 0
        while place < len(statements):
            (guard, negated, name, operands), place = statements[place], place + 1
            if name in (".reg", ".branchtargets", ".pragma") or (guard and bool(self.registers[guard]) == negated):
                continue
            assert name != "trap", "the kernel trapped"
            if name == "bra.uni":
                place = labels[operands[0]]
            elif name == "brx.idx.uni":
                targets, index = statements[labels[operands[1]]][3], self.read(operands[0])
                assert index < len(targets), "a jump past the end of its table"
                place = labels[targets[index]]
            elif name == "elect.sync":
                self.registers[operands[0].split("|")[1]] = 1
            elif name == "mov.b64":
                low, high = (self.read(half) for half in listed(operands[1]))
                self.registers[operands[0]] = high << 32 | low
            elif name in _ARITHMETIC and not any(operand.startswith("{") for operand in operands):
                self.registers[operands[0]] = _ARITHMETIC[name](*map(self.read, operands[1:])) & _WORD
            else:
                self._instruction(self, name, operands)
        return self.registers


def listed(operand):
    return [item.strip() for item in operand[1:-1].split(",")]
