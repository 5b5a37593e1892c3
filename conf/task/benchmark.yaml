# Scores a model on questions. data.path= names your own too. See docs/benchmarks.md.
_target_: lmexp.tasks.Benchmark
benchmarks: null # lm-eval's, as in [arc_easy,hellaswag], or files of questions
baseline: null # another model, to compare with question by question
shots: null # solved examples before each question; null is the benchmark's own number, mostly 0
samples: null # the first so many questions of each; null is all
chat: false # true asks through each model's chat template
system: null # with chat; null is the data.system that the model was trained with
