"""From a step to its batch.

Start with `Pipeline.batch` in pipeline.py. It asks the package `order` for the step's rows, fields.py for their arrays,
and finishing.py for the transforms and the format. The `Run` in run.py adds a position, which state.py saves and
restores, and prefetch.py builds ahead of it. tracing.py goes between steps and documents, progress.py says what a
run has taken, ranks.py compares the ranks'
pipelines, and dataset.py writes rows for trainers that take a dataset.
"""
