defaults:
  - common
  - _self_
  - hardware: auto
  - data: auto
  - model: pretrained
  - task: loss
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seq_len: null # tokens in a window; null is the run's, or the model's context up to 2,048
eval_max_tokens: auto # a fixed sample of the data; null is all; auto is all, or the sample that its run used
scorers: [] # task=score: more measures of an answer, as in [final_number,my_module.my_scorer]

tokenizer:
  chat_template: null # a Jinja file, in place of the model's own
  template_args: null # its variables, as in {enable_thinking: false}
