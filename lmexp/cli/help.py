"""`--help` of each script, on one screen."""

FLAGS = """\
  -m lr=1e-3,3e-3   run every combination of the values, and rank them
  --cfg job         show every key of a command, with its value
  --config-dir DIR  add your own YAML files      --version"""

HELP = {
    "train": f"""\
Train a model. Settings are key=value, as in: model=llama optimizer=adamw lr=3e-3

  task=        pretrain, sft, dpo, grpo, distill, prepare
  model=       xonelm, llama, nanochat, pretrained (with model.path=)
  size=        tiny, small, base, 500m, scaled (with size.depth=)
  optimizer=   luminav, muon, adamw                adapter=  none, lora
  data=        text, chat, preferences, tokens (each with data.path=); mix;
               or one of stdlib, stdlib_chat, tinystories, dolly
  hardware=    auto, cpu, mps, budget, entry, pro, high, ultra
  experiment=  study, study_contest, sft_500m, xonelm_tinystories

  lr=  batch_size=  seq_len=  seed=    the settings that are changed most often
  max_steps=  max_tokens=  epochs=     the length of training; or max_bytes=
  resume=FOLDER                        continue a run, or make it longer
  repeat=FOLDER lr=1e-3                start a run like that one, with a change
  hydra.run.dir=FOLDER                 name the run's folder
  search=contest optimizer=muon,adamw  say which is better; search=ladder, at scale

{FLAGS}""",
    "evaluate": f"""\
Measure or use a saved model. Settings are key=value, as in: task=generate

  task=loss       held-out loss          task=score    answers against references
  task=generate   continue or chat       task=draft    is a draft model worth it?
  task=benchmark  questions, with error  task=serve    OpenAI's API, a chat page
  task=compare    rank runs              task=runs     list runs
  task=clean      free disk space        task=push     upload a model to the Hub
  task=doctor     check this machine     task=dashboard  save a wandb workspace
  task=scaling    fit scaling laws to runs, and predict a larger one

  model.path=     a folder, run, sweep or Hub id; by default the newest training
  data.path=      a file, folder or glob; by default the data it was trained on
  task.prompts=   a [list] or a file     task.chat=true  use the chat template
  task.benchmarks=[arc_easy,FILE]        task.baseline=  a model to compare with

{FLAGS}""",
    "quantize": f"""\
Quantize a saved model. Settings are key=value, as in: quant=int8_dynamic

  quant=       int4_gptq, int4_awq, int4_distill, int4_rtn,
               int8_dynamic, int8_static, fp8;
               bf16 or fp16 for a plain model, with any adapter merged in
  model.path=  a folder, run, sweep or Hub id; by default the newest training
  data.path=   text to calibrate and measure on; by default the training data
  export=gguf  also write files for llama.cpp and Ollama

{FLAGS}""",
}
