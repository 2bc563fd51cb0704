"""Adapters for the installed vLLM's Triton kernels. They use only the public interface, as a user's kernel would."""
