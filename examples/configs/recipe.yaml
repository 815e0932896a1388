# A run that is planned in tokens, with a cap on repeats and other weights for its last tenth.
tokenizer: bytes
layout: {kind: pack, length: 512, multiple_of: 4}  # As context parallelism on two ranks needs.
mix:
  sources:
    prose: {source: ../data/shards}
    answers: {source: ../data/preferences.jsonl, schema: {kind: text, field: chosen}}
  weights:  # Each key is the share of the run that comes before those weights.
    0: {prose: 0.8, answers: 0.2}
    0.9: {prose: 0.5, answers: 0.5}
  num_tokens: 1e5
  max_epochs: {answers: 4}
batches: {batch_size: 8, balance: 1}
