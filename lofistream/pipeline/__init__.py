"""From a pipeline file to a run folder.

`drafts` reads the file into `settings`, which with the data make a `job`. `run` takes the job's
`forecast`, then has `fitting` do the work and keep it in `folders`.
"""
