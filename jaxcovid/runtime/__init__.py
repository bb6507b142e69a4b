"""Devices, hosts, threads, storage and caches: what every other package runs on."""
