# The source code and language reference of the running Python. Nothing is downloaded.
_target_: lmexp.data.StdlibText
val_fraction: 0.02
max_documents: null
dedup: null # exact or near removes duplicates from training, and copies of validation documents; null is none
filters: null # of training documents: length, repetition, prose, or your own, as in [length,my_filters.keep]
exclude: null # files of questions or texts; training documents that hold one are removed
