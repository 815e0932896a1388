"""What happens to the kernel's arrays before the user gets them: transforms, formats and masks.

Start reading at finishing.py. It runs the transforms (transforms.py) and then a format (formats.py), and splits the
result into micro-batches. counting.py finds the divisor of the loss, and expressing.py refuses a format that can't
express that loss. masks.py is apart from that path: users call it on a finished batch, in numpy, torch or JAX.
"""
