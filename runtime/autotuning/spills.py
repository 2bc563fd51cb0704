"""Recognises an argument in which a kernel parks values, to read them back later."""

import ast
from types import FunctionType

from warptune.kernels.core.modules import source_in

_MOVERS = {"make_block_ptr", "advance", "make_tensor_descriptor"}


def reads_back(kernel: FunctionType, argument: str) -> bool:
    """Whether its source stores to the argument, then has a barrier, and then loads from the argument.

    The store and the load must each be in a branch, since a config that does not spill skips both.
    """
    code = kernel.__code__
    if (definition := source_in(code.co_filename).function(code)) is None:
        return False
    pointers, awaited = {argument}, ["store", "debug_barrier", "load"]

    def points_into_it(node: ast.AST) -> bool:
        if isinstance(node, ast.BinOp):
            return points_into_it(node.left) or points_into_it(node.right)
        if isinstance(node, ast.Call):
            return _name(node) in _MOVERS and any(map(points_into_it, _operands(node)))
        return isinstance(node, ast.Name) and node.id in pointers

    branches = (node for node in ast.walk(definition) if isinstance(node, ast.If | ast.IfExp))
    conditional = {node for branch in branches for node in ast.walk(branch)}
    nodes = [node for node in ast.walk(definition) if isinstance(node, ast.Assign | ast.Call)]
    for node in sorted(nodes, key=lambda each: (each.lineno, each.col_offset)):
        if isinstance(node, ast.Assign):
            names = {target.id for target in node.targets if isinstance(target, ast.Name)}
            pointers = pointers | names if points_into_it(node.value) else pointers - names
        elif awaited[:1] == [name := _name(node)] and (
            name == "debug_barrier" or (node in conditional and any(map(points_into_it, _operands(node))))
        ):
            del awaited[0]
    return not awaited


def _name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def _operands(call: ast.Call) -> list[ast.AST]:
    """Those that may be its pointer: the first, or the descriptor whose method it is."""
    return [getattr(call.func, "value", call.func), *[*call.args, *(each.value for each in call.keywords)][:1]]
