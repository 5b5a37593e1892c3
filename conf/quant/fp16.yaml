# A plain model folder in float16, with any adapter merged in. It needs no calibration.
type: fp16
