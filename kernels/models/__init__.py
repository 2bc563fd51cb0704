"""From a Hugging Face config to a model's layers, and from those to the problems worth tuning."""

from warptune.kernels.models.families import read_model
from warptune.kernels.models.layers import Attention, Experts, Layer, Linear, Model, Parallelism
from warptune.kernels.models.quantisation import Quantisation
from warptune.kernels.models.workload import Entry, Workload, problems_of

__all__ = [
    "Attention",
    "Entry",
    "Experts",
    "Layer",
    "Linear",
    "Model",
    "Parallelism",
    "Quantisation",
    "Workload",
    "problems_of",
    "read_model",
]
