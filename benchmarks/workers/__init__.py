"""Each runs in a process of its own, in the environment of the library that it times."""
