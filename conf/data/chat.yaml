# Conversations, in any shape that docs/data.md lists. The keys are those of text.yaml.
defaults: [text, _self_]
_target_: lmexp.data.ChatData
