"""Times this library beside its peers. `./run compare --help` tells more."""
