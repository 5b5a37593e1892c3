_target_: lmexp.tasks.Generate
prompts: null # a list, or a file with one on each line or in a prompt column; null asks at the terminal
chat: false # true puts each prompt through the model's chat template
max_new_tokens: 128
temperature: 0.7 # 0 is greedy
top_p: 0.9 # 1 is off
top_k: 50 # 0 is off
stop: [] # strings that end a generation
draft: null # a smaller model with the same tokenizer, for speculative decoding; see docs/drafts.md
draft_length: 3 # tokens that it proposes at a time; task=draft finds the best number
