"""`torch.compile(backend="warptune")`: Inductor, with passes that put our ops into its graphs."""
