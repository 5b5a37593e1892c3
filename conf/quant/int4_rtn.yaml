# 4-bit weights in groups, rounded to nearest. It needs no calibration.
type: int4_rtn
