"""Other libraries' tasks as simulators on tensors. Each module needs its library installed."""
