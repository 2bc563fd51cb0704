"""What the matmul tests load into a worker: matmul on odd views, bare activations, and an accumulating epilogue."""

from typing import Literal

import pydantic
import torch
import triton
import triton.language as tl
from matrix_views import VIEWS

from warptune.kernels import Kernel, StoringEpilogue, Tolerance
from warptune.kernels.core.epilogue import REGISTERED
from warptune.kernels.matmul import Matmul
from warptune.kernels.matmul.problem import MatmulProblem


class ViewedMatmul(Matmul):
    """Launches on tensors whose strides the problem does not describe."""

    name = "viewed_matmul"

    class Problem(MatmulProblem, frozen=True):
        inputs_view: Literal[*VIEWS]
        output_view: Literal[*VIEWS]

    def inputs(self, problem, torch_device):
        def viewed(dense):
            def make(*shape):
                return (problem.k**-0.25 * torch.randn(shape, device=torch_device)).to(dense.dtype)

            if dense.dim() == 1:
                return VIEWS[problem.inputs_view](make, 1, len(dense))[0]
            return VIEWS[problem.inputs_view](make, *dense.shape)

        return [None if dense is None else viewed(dense) for dense in super().inputs(problem, torch_device)]

    def output(self, problem, torch_device):
        def make(*shape):
            return torch.empty(shape, dtype=problem.output_dtype, device=torch_device)

        return VIEWS[problem.output_view](make, problem.m, problem.width)


@triton.jit
def activate(x, out, is_nan, n, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = FUNCTION(tl.load(x + at, at < n), None, None, None, None)
    tl.store(out + at, tl.where(values != values, 0.0, values), at < n)
    tl.store(is_nan + at, (values != values).to(tl.int32), at < n)


class Activation(Kernel):
    """An epilogue by itself, on a dense sweep, every power of two, the infinities and NaN."""

    name = "activation"

    class Problem(pydantic.BaseModel):
        epilogue: str

    def space(self, problem, device):
        return {"block": [4096]}

    def inputs(self, problem, torch_device):
        powers = 2.0 ** torch.arange(-126, 127)
        # At minus infinity the smooth ones are 0 times infinity, which PyTorch leaves as NaN on some devices.
        special = torch.tensor([0.0, torch.nan, torch.inf, *[-torch.inf] * (problem.epilogue == "relu")])
        return (torch.cat([torch.linspace(-30, 30, 60_001), powers, -powers, special]).to(torch_device),)

    def output(self, problem, torch_device):
        [x] = self.inputs(problem, torch_device)
        return torch.empty_like(x), torch.empty_like(x, dtype=torch.int32)

    def reference(self, problem, x):
        expected = REGISTERED[problem.epilogue].reference(problem, x.double())
        return expected.where(x != torch.inf, torch.inf).where(~x.isnan(), 0.0), x.isnan().int()

    def tolerance(self, problem):
        return Tolerance(relative=2**-20, absolute=2e-7), None

    def launch(self, problem, config, out, x):
        function = REGISTERED[problem.epilogue].function
        activate[(triton.cdiv(len(x), config["block"]),)](x, *out, len(x), function, config["block"])


@triton.jit
def add_and_count(values, rows, columns, inside, out, extras):
    sums, visits = out
    _, width = extras
    tl.atomic_add(sums + rows * width + columns, values, inside)
    tl.atomic_add(visits + rows * width + columns, inside.to(tl.int32), inside)


class AddAndCount(StoringEpilogue):
    """Adds the product to a matrix, and counts how often it sees each element."""

    name, function = "add_and_count", add_and_count

    def inputs(self, problem, torch_device):
        return torch.randn(problem.m, problem.n, device=torch_device), problem.n

    def output(self, problem, torch_device):
        sums = torch.empty(problem.m, problem.n, device=torch_device)
        return sums, torch.empty_like(sums, dtype=torch.int32)

    def initial(self, problem, start, width):
        return start, torch.zeros_like(start, dtype=torch.int32)

    def reference(self, problem, values, start, width):
        return start + values, torch.ones_like(start, dtype=torch.int32)

    def tolerance(self, problem, product):
        return Tolerance(relative=2**-20, absolute=product.absolute), None


@triton.jit
def count_by_sizes(values, rows, columns, inside, out, extras):
    start, width, height = extras
    add_and_count(values, rows, columns, (rows < height) & (columns < width), out, (start, width))


class CountBySizes(AddAndCount):
    """Masks by the sizes and not by `inside`, as the manual allows."""

    name, function = "count_by_sizes", count_by_sizes

    def inputs(self, problem, torch_device):
        return *super().inputs(problem, torch_device), problem.m

    def initial(self, problem, start, width, height):
        return super().initial(problem, start, width)

    def reference(self, problem, values, start, width, height):
        return super().reference(problem, values, start, width)


@triton.jit
def add_up(values, rows, columns, inside, out, extras):
    of_rows, of_columns = out
    height, width = extras
    values = tl.where(inside, values, 0.0)
    tl.atomic_add(of_rows + rows, tl.sum(values, 1)[:, None], rows < height)
    tl.atomic_add(of_columns + columns, tl.sum(values, 0)[None, :], columns < width)


class AddUp(StoringEpilogue):
    """The sums of the rows and of the columns. One of the two crosses warps, through shared memory."""

    name, function = "add_up", add_up

    def inputs(self, problem, torch_device):
        return problem.m, problem.n

    def output(self, problem, torch_device):
        return torch.empty(problem.m, device=torch_device), torch.empty(problem.n, device=torch_device)

    def initial(self, problem, m, n):
        return torch.zeros(m), torch.zeros(n)

    def reference(self, problem, values, m, n):
        return values.sum(1), values.sum(0)

    def tolerance(self, problem, product):
        return Tolerance(relative=2**-16, absolute=product.absolute * max(problem.m, problem.n) ** 0.5)
