"""Running a resolved config: one job, or the jobs of a sweep."""
