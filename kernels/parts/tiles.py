"""The tile scheduler: which output tile a piece of work is."""

import triton
import triton.language as tl


@triton.jit
def grouped_tile(tile, tile_rows, tile_columns, group):
    """Walks down bands of `group` tile rows, so that the tiles in flight share operands in L2."""
    band_tiles = group * tile_columns
    top = tile // band_tiles * group
    height = tl.minimum(tile_rows - top, group)
    inside = tile % band_tiles
    return top + inside % height, inside // height
