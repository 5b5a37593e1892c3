"""The kernels that Triton compiles for an NVIDIA GPU. Import them late: not every machine has Triton."""
