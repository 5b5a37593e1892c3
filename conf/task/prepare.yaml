# Tokenizes the data, and shows what would be trained on.
_target_: lmexp.tasks.Prepare
examples: 3 # documents to show with their supervised tokens marked, and of each step of cleaning
output: null # a .jsonl file to write the kept training documents to
