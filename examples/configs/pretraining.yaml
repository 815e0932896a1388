# Two sources in a mixture whose shares change, with a tokenizer trained on both.
tokenizer:
  train: {source: [../../docs/*.md, ../../agnostic_data/**/*.py], vocab_size: 2048}
schema: {kind: text, per: paragraph, allow_special: false}  # These files mention special tokens.
splits: {train: 0.95, validation: 0.05}
layout: {kind: blocks, length: 128}  # Validation pads its last row, and so scores every token.
mix:
  sources:
    prose: {source: ../../docs/*.md}
    code: {source: ../../agnostic_data/**/*.py}
  weights:  # Each key is the row at which those shares start.
    0: {prose: 0.3, code: 0.7}
    80_000: {prose: 0.6, code: 0.4}
  num_rows: 1e6
batches:
  batch_size: {0: 8, 1000: 16}  # These keys are steps.
  seed: 0
