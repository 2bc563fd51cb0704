"""The warp-specialised matmul for Hopper, in Gluon."""
