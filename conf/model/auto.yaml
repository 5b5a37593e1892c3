# XoneLM, unless the task brings its own model.
defaults: [xonelm]
