"""Every implementation takes its softmax in base 2."""

import triton.language as tl

LN_2 = tl.constexpr(0.6931471805599453)
# The maximum of a row that has seen no key. It is finite, so that the difference of two is no NaN.
NO_MAX = tl.constexpr(-3e38)
