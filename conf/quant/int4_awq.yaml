# 4-bit weights in groups. Channels with large inputs are scaled up before rounding.
type: int4_awq
