"""The operations on NumPy arrays, and the automata that all adapters take."""
