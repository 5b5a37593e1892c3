# databricks-dolly-15k (Databricks employees; CC BY-SA 3.0), from the Hub.
defaults: [chat, _self_]
path: hf://datasets/databricks/databricks-dolly-15k/databricks-dolly-15k.jsonl
