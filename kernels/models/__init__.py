"""From a Hugging Face config to a model's layers, and from those to the problems worth tuning."""
