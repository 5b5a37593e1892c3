# What every script shares.

seed: 0 # fixes the first weights, the order of the data, all noise, and sampling
plugins: [] # modules of your own to import first, as in plugins=[my_models]

wandb:
  mode: auto # online if there is a key, else offline; or online, offline, disabled
  project: ${oc.env:WANDB_PROJECT,lmexp} # where the runs are listed
  entity: ${oc.env:WANDB_ENTITY,null} # the team; null is your default one
  name: null # null is the run folder's name; a sweep's job adds its swept values, or is named by them
  tags: [] # labels to filter the runs by

hub: # see docs/sharing.md
  repo_id: null # owner/name: push the resulting model there, or a sweep's winner
  private: true # of a repository that is created; false also allows a push to a public one

hydra:
  run:
    dir: outputs/${fresh_name:${hydra.job.config_name}} # a job's folder; the same command and folder continue it
  sweep:
    dir: outputs/${fresh_name:sweep} # the same for a sweep or a contest
    subdir: ${job_name:${hydra.overrides.task},${hydra.sweep.dir}}
  # Hydra must write nothing into a folder that the job may refuse.
  output_subdir: null
  job:
    chdir: false
