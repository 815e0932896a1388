# Packed chats. Only the replies and their end-of-turn tokens are learned.
source: ../data/chats.jsonl
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
schema: {kind: chat, train_on: assistant}
layout: {kind: pack, length: 192}
batches: {batch_size: 2, seed: 0, format: transformers}
