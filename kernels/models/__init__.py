"""From a Hugging Face config to a model's layers, and from those to the problems worth tuning."""

from warptune.kernels.models.architectures import read_model
from warptune.kernels.models.layers import Attention, Experts, Layer, Linear, Model, Parallelism
from warptune.kernels.models.quantisation import Quantisation
from warptune.kernels.models.workload import LayerPlan, Workload, problems_of

__all__ = [
    "Attention",
    "Experts",
    "Layer",
    "LayerPlan",
    "Linear",
    "Model",
    "Parallelism",
    "Quantisation",
    "Workload",
    "problems_of",
    "read_model",
]
