# 8-bit floating-point weights (e4m3). It needs no calibration.
type: fp8
