"""auto-round, for quantize.py to start in that tool's own environment. Prints its seconds.

It saves the rounded weights as floats, which any transformers loads.
"""

import sys
import time

import numpy as np
import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer

if __name__ == "__main__":
    source, ids, setting, group_size, folder = sys.argv[1:]
    iterations, batch_size = map(int, setting.split("x"))
    rows = torch.tensor(np.load(ids))
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    start = time.perf_counter()
    tuner = AutoRound(
        model, AutoTokenizer.from_pretrained(source), bits=4, group_size=int(group_size), sym=True,
        dataset=list(rows[:, None]), nsamples=len(rows), seqlen=rows.shape[1], iters=iterations, batch_size=batch_size,
        amp=False, device_map="cpu",
    )  # fmt: skip
    model, _ = tuner.quantize()
    seconds = time.perf_counter() - start
    model.save_pretrained(folder)
    print(seconds)
