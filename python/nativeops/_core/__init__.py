"""The call layer, which every adapter shares. It knows NumPy, and no framework."""
