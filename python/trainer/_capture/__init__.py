"""From an `nn.Module` to the graphs that the standard `torch` plugin reads."""
