"""What the parameters mean that several implementations have. An implementation's own words override these."""

GEMM = {
    "block_m": "Rows of a tile of the output",
    "block_n": "Columns of a tile. Under a gated epilogue it counts output columns, not those of `b`",
    "block_k": "Values along k in each step",
    "k_tiles": "K tiles in each stage",
    "num_warps": "Warps in each program",
    "num_stages": "Steps of K that are in shared memory or on their way",
    "swizzle": "The stages' swizzle in shared memory, in bytes",
    "group_m": "The tile order: tile rows that are walked together. Neighbouring programs then share operands in L2, "
    "which pays even in a single wave",
    "persistent": "One program for each slot of the GPU, looping over tiles",
    "split_k": "Programs that share one tile's K. The last to finish adds the parts in a fixed order, so results "
    "repeat bit for bit and no program waits",
    "store_chunks": "The tile is written in so many column chunks, which leaves shared memory for more stages",
    "matrix_instr_nonkdim": "On AMD, the rows and columns of one MFMA",
}

HOPPER_GEMM = GEMM | {
    "block_m": "Rows of a tile of the output. The tiles share the rows evenly, so this is the most",
    "block_n": "Its columns, likewise. On `wgmma`'s left a block is padded to 64 rows for each consumer",
    "swap": "Makes `b` the left operand of `wgmma`, which takes 64 rows at a time, and writes the tile transposed. "
    "The tokens are then on the right, where a tile can fit them closely",
    "consumers": "Warpgroups that run `wgmma`. Three give tiles of 192",
    "consumer_registers": "Registers for each consumer thread; producers keep 32. Fewer let programs share an SM",
    "multicast": "Two programs form a cluster, and each K tile of this operand is loaded once for both",
    "store": "`tma`, through swizzled shared memory (`stmatrix`), or `direct` from registers",
}

SCALED_HOPPER_GEMM = HOPPER_GEMM | {
    "k_tiles": "K tiles of 128 bytes in each stage",
    "overlap": "The next `wgmma` is issued before the last one's partial sum is promoted or its stage handed back",
}

ATTENTION = {
    "block_n": "Keys in a block",
    "num_stages": "Blocks of K, and of V, in shared memory",
    "q_stages": "Tiles of Q in shared memory. With 2, the next tile's Q loads during this one",
    "order": "`paired` takes a long and a short causal tile in turn, and `longest_first` the longest of each band",
    "band": "Heads whose tiles `longest_first` takes together. Small bands keep K and V in L2, but load the SMs "
    "unevenly if causal",
}
