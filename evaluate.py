"""See `python evaluate.py --help` and conf/evaluate.yaml."""

from lmexp.cli import evaluate

if __name__ == "__main__":
    evaluate()
