"""`accelerate`: routes a model's layers to the ops, and fuses what pays."""
