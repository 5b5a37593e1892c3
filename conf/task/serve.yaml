# OpenAI's API and a chat page. See docs/serving.md.
_target_: lmexp.tasks.Serve
host: 127.0.0.1 # any other than loopback needs a key, in the environment variable LMEXP_API_KEY
port: 8000 # 0 takes a free one
baseline: null # a second model; the page shows both side by side
draft: null # a smaller model with the same tokenizer, for speculative decoding
draft_length: 3
max_new_tokens: 1024 # the most in one answer, whatever a request asks for

# For requests that do not set their own.
system: null # null is the data.system that the model was trained with
temperature: 0.7
top_p: 1.0
top_k: 0
min_p: null
repetition_penalty: null
