# The closest 4-bit weights, and the slowest to make: AWQ's scales, GPTQ, then the groups' scales and the norms
# are trained towards the float model. Without data it calibrates on text that the model writes.
type: int4_distill
