_target_: lmexp.tasks.Prepare
examples: 3 # documents to show with their supervised tokens marked
