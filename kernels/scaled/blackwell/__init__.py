"""The scaled and grouped matmul for Blackwell, in Gluon. Compiled, not run on hardware."""
