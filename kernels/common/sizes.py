"""Arithmetic on sizes, for the host. Triton's own versions are too slow to call for every config of a space."""

SMALLEST_BLOCK = 16
LARGEST_SIZE = 2**31 - 2**16  # leaves room for a tile's overhang in 32-bit coordinates


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def covering_block(size: int) -> int:
    """The smallest block that covers `size` in one piece."""
    return max(SMALLEST_BLOCK, next_power_of_two(size))
