defaults:
  - common
  - _self_
  - hardware: auto
  - data: auto
  - model: pretrained
  - quant: int4_gptq
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

task:
  _target_: lmexp.tasks.Quantize

quant:
  group_size: null # int4 weights that share a scale: 32, 64, 128 or 256; null is 128, or 32 with export=gguf
  symmetric: true # false gives each int4 group a zero point too
  double_quant: false # stores the int4 groups' scales in 8 bits
  embeddings: false # true quantizes embeddings and head to the type's own grid; int8 to 8 bits with any type
  compute_dtype: auto # of the float matmuls: fp32, bf16 or fp16; auto is bf16 in the kernels for few tokens
  skip: [] # layers to leave in float, as in [down_proj,blocks.0]

calibration: # from the training split; int4_rtn and fp8 use none
  samples: 128 # 0 leaves int8_dynamic unsmoothed
  seq_len: 512 # a model with a shorter context gets as many tokens, in more samples
  own_text: null # true has the model write them; null does so for int4_distill if there is no data

export: null # gguf also writes model/model.gguf for llama.cpp, and a Modelfile for Ollama
seq_len: null # tokens in a validation window; null is the run's, or the model's context up to 2,048
eval_max_tokens: auto # a fixed sample of the validation split; auto is 32768, or the sample that its run used

tokenizer:
  chat_template: null # a Jinja file, in place of the model's own
  template_args: null # its variables, as in {enable_thinking: false}
