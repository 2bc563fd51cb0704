"""Which config to try next: Bayesian optimisation over a kernel's space."""
