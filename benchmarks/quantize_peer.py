"""llm-compressor's GPTQ, for quantize.py to start in that tool's own environment. Prints its seconds."""

import sys
import time

import numpy as np
import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM

if __name__ == "__main__":
    source, ids, observer, group_size, folder = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    rows = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in torch.tensor(np.load(ids))]
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    weights |= {"group_size": int(group_size), "observer": observer}
    recipe = GPTQModifier(
        config_groups={"int4": {"targets": ["Linear"], "weights": weights}},
        ignore=["lm_head"],
        actorder="static",
    )
    start = time.perf_counter()
    oneshot(model=model, dataset=torch.utils.data.DataLoader(rows), recipe=recipe)
    seconds = time.perf_counter() - start
    model.save_pretrained(folder, save_compressed=True)
    print(seconds)
