"""Overlapping windows over a log, with a tokenizer trained on it."""

import agnostic_data as ad
from backends import load, parser_for, show

parser = parser_for(__doc__)
parser.add_argument("--vocab-size", type=int, default=1000)
parser.add_argument("--length", type=int, default=64)
arguments = parser.parse_args()

tokenizer = ad.train_tokenizer(arguments.path, arguments.vocab_size, pre_tokenizer="whitespace")
corpus = ad.tokenize(arguments.path, tokenizer)
rows = ad.blocks(corpus, arguments.length, stride=max(arguments.length // 2, 1), tail="drop")
batches = ad.Batches(rows, batch_size=8, last="drop", format="xy")

print(f"{corpus.vocab_size} tokens in the vocabulary; {batches}")
x, y = next(iter(load(batches, arguments.backend)))
show(x=x, y=y)
