# Checks this machine, and prints a report to paste into a bug report.
_target_: lmexp.tasks.Doctor
network: true # false asks neither wandb nor the Hub
