# Plain text, cut into documents at <|endoftext|> lines, or tables with a `text` field. See docs/data.md.
_target_: lmexp.data.TextData
path: null # a file, folder, archive, glob or hf://datasets/owner/name/…; or a [list] of them
val_path: null # the same for validation; null holds out a part of `path`
val_fraction: null # the size of that part; null is 0.05
max_documents: null # read only the first ones of `path`
fields: null # your names for the fields, as in 'data.fields={text: body}'
domain_field: null # null is a domain, category or source field, or else the file
encoding: utf-8 # of files without a byte-order mark
skip_bad_rows: false # leave out broken rows and count them, in place of stopping
splits: null # false takes every file of a folder, also those named as validation or test data, or as a README
special_tokens: null # true makes a special token of its spelling, for text that is formatted already
dedup: null # exact or near removes duplicates from training, and copies of validation documents; null is none
filters: null # of training documents: length, repetition, prose, or your own, as in [length,my_filters.keep]
exclude: null # files of questions or texts; training documents that hold one are removed
