"""The scaled and grouped matmul for Hopper, in Gluon."""
