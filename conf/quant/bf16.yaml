# A plain model folder in bfloat16, with any adapter merged in. It needs no calibration.
type: bf16
