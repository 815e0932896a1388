"""Text files, such as BabyLM's, cut into chunks that each get BOS and EOS, and padded to a batch's longest."""

import agnostic_data as ad
from backends import load, parser_for, show

parser = parser_for(__doc__)
parser.add_argument("--tokenizer", default="FacebookAI/roberta-base")
parser.add_argument("--chunk", type=int, default=128)
arguments = parser.parse_args()

chunks = ad.tokenize(arguments.path, arguments.tokenizer, schema=ad.Text(), format="text").chunk(arguments.chunk)
rows = ad.pad(chunks, arguments.chunk + 2, bos=True, eos=True)
batches = ad.Batches(rows, batch_size=16, width="longest")

print(batches)
batch = next(iter(load(batches, arguments.backend)))
show(inputs=batch["input_ids"], targets=batch["targets"], target_mask=batch["loss_weights"] > 0)
