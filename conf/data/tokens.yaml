# A token store that exists already. docs/data.md has the format.
_target_: lmexp.data.TokenData
path: null # a folder, or hf://datasets/owner/name/subfolder
max_documents: null
