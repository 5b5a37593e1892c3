# Continues prompts, or chats. See docs/generation.md.
_target_: lmexp.tasks.Generate
prompts: null # a list, or a file with one on each line or in a prompt column; null asks at the terminal
chat: false # true puts each prompt through the model's chat template
system: null # with chat; null is the data.system that the model was trained with
escapes: null # true reads \n, \t and \\ in prompts, system and stop as a new line, a tab and a backslash
max_new_tokens: 128 # of each generation
temperature: 0.7 # 0 is greedy
top_p: 0.9 # keep the likeliest tokens that add up to this chance; 1 is off
top_k: 50 # keep so many of the likeliest tokens; 0 is off
min_p: null # drop tokens with less than this share of the likeliest one's chance
repetition_penalty: null # above 1, tokens that are in the prompt or the answer become less likely
stop: [] # strings that end a generation
n: null # samples of each prompt; null is one
schema: null # a JSON Schema's file, which every answer then follows
keep: null # a scorer: final_number, exact_match, json_fields or module.function; answers that score under 1 are dropped
output: null # a .jsonl file for the prompts' rows with their answers; the same command continues it
draft: null # a smaller model with the same tokenizer, for speculative decoding; see docs/drafts.md
draft_length: 3 # tokens that it proposes at a time; task=draft finds the best number
