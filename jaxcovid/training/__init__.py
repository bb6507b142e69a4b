"""One train step and one loop, over any number of devices and hosts."""
