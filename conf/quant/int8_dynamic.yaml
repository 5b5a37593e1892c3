# 8-bit weights and inputs. Each token's input scale is found at run time.
type: int8_dynamic
