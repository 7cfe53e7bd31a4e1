"""Automata: the `Fsa` class, and the functions that build and read them."""
