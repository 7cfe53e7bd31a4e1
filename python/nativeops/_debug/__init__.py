"""Recording, replay, dump files, the self-test and the `nativeops` command."""
