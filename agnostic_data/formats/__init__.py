"""What happens to a step's fields before the user gets them. batches/finishing.py runs the first two in turn.

1. transforms.py: functions from a batch to a batch, with their random numbers, and what they may declare.
2. format.py: what a format is, and how it refuses a loss that it can't express. builtin.py has every format.
3. masks.py is apart from that path: users call it on a finished batch. arrays.py lets it work in numpy, torch and JAX.
"""
