"""See `python quantize.py --help` and conf/quantize.yaml."""

from lmexp.cli import quantize

if __name__ == "__main__":
    quantize()
