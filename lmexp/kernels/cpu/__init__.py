"""The kernels that numba compiles for a CPU. Import them late: numba takes a third of a second."""
