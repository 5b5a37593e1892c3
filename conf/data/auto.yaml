# For a saved model: the data of the run that made it or, given `path`, whichever kind that holds.
# The keys are those of text.yaml; null keeps the run's value or the default.
path: null
val_path: null
val_fraction: null
max_documents: null
fields: null
domain_field: null
encoding: null
skip_bad_rows: null
splits: null
special_tokens: null
system: null
dedup: null
filters: null
exclude: null
