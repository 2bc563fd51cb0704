"""The matmul for AMD CDNA, in Gluon. Compiled, not run on hardware."""
