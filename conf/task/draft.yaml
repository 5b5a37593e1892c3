# Says whether a draft speeds up its target, model.path. See docs/drafts.md.
_target_: lmexp.tasks.Draft
draft: null # a model folder, a run, a sweep or a Hub id
prompts: null # a list, or a file as for task=generate; null takes held-out ones from the data
samples: 8 # how many of those
chat: false # true puts each prompt through the target's chat template
audio: null # a file, folder or glob to transcribe, for a Whisper or Voxtral target
language: en # of that audio
max_new_tokens: 64 # for each prompt
min_agreement: null # exit with an error if the top-1 agreement is lower
# These matter only to the acceptance rate and the speed-up:
draft_length: null # the number of proposed tokens to time; null is the best predicted one
temperature: 0.0
top_p: 0.9
top_k: 50
timing_seconds: 2.0 # each timing is repeated until it has lasted this long
