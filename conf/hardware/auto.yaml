# The best device that there is.
tier: auto # the first CUDA GPU's, else mps, else cpu
precision: auto # or fp32, bf16 (mixed), fp16 (mixed, with loss scaling), pure_bf16 (LuminaV only)
micro_batch_tokens: null # tokens in one forward pass; null follows the tier and the model's size
activation_checkpointing: null # null is on from the 500m size up, on tiers below ultra
parallel: ddp # under torchrun: ddp replicates the model, fsdp shards it
threads: null # of the CPU, at most; null is all cores, which the small jobs of a sweep share
