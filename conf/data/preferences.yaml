# Prompts with a chosen and a rejected answer, as docs/preferences.md lists them. The keys are those of chat.yaml.
defaults: [chat, _self_]
_target_: lmexp.data.PreferenceData
