# 8-bit weights and inputs. Calibration fixes each layer's input scale.
type: int8_static
