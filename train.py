"""See `python train.py --help` and conf/train.yaml."""

from lmexp.cli import train

if __name__ == "__main__":
    train()
