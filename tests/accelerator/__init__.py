"""The paths of GPUs and TPUs. They run on the accelerator at hand, or else on the CPU."""
