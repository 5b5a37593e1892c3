# The source code and language reference of the running Python. Nothing is downloaded.
_target_: lmexp.data.StdlibText
val_fraction: 0.02
max_documents: null
