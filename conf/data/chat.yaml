# Conversations, in any shape that docs/data.md lists. The other keys are those of text.yaml.
defaults: [text, _self_]
_target_: lmexp.data.ChatData
system: null # the system text of each conversation that has none
