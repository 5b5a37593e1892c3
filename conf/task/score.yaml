# Answers held-out prompts, and measures the answers against the references.
_target_: lmexp.tasks.Score
samples: 200 # held-out prompts to answer, from every domain; null is all
max_new_tokens: 128 # the run says how many answers this cut off
temperature: 0.0
top_p: 1.0
top_k: 0
min_p: null
repetition_penalty: null
system: null # for conversations that have none; null is data.system
schema: null # a JSON Schema's file, which every answer then follows
baseline: null # another model, which answers the same prompts
