# 4-bit weights in groups. Each column's rounding error is made up for by the later ones.
type: int4_gptq
