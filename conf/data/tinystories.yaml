# TinyStories (Eldan and Li; CDLA-Sharing-1.0), about 2 GB from the Hub.
defaults: [text, _self_]
path: hf://datasets/roneneldan/TinyStories/TinyStories-train.txt
val_path: hf://datasets/roneneldan/TinyStories/TinyStories-valid.txt
