"""Fine-tune a tagger of named entities with Hugging Face's Trainer, from labels on words.

python trainer_ner.py data/entities.jsonl
"""

import argparse
from typing import Any

from transformers import AutoModelForTokenClassification, AutoTokenizer, Trainer, TrainingArguments

import agnostic_data as ad
import agnostic_torch

TAGS = ["O", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", help=f"records with a list of words and a list of their tags, from {', '.join(TAGS)}")
parser.add_argument("--model", default="google-bert/bert-base-cased")
parser.add_argument("--length", type=int, default=128)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--learning-rate", type=float, default=5e-5)
parser.add_argument("--out", default="tagger")
arguments = parser.parse_args()
tokenizer = AutoTokenizer.from_pretrained(arguments.model, add_prefix_space=True)  # RoBERTa needs that for words.


class TaggerTrainer(agnostic_torch.TrainerMixin, Trainer):
    pass


def tag_tokens(record: dict[str, Any]) -> dict[str, list[int]]:
    """A word's first token gets its tag, and the others are not learned. The layout adds the special tokens."""
    ids, labels = [], []
    pieces = tokenizer(record["words"], add_special_tokens=False)["input_ids"]
    for tokens, tag in zip(pieces, record["tags"], strict=True):
        ids += tokens
        labels += [-100 if place else TAGS.index(tag) for place in range(len(tokens))]
    return {"input_ids": ids, "labels": labels}


corpus = ad.tokenize(arguments.path, arguments.model, map=tag_tokens, token_columns=["labels"])
rows = ad.pad(corpus, arguments.length, overflow="truncate")
batches = ad.Batches(rows, 8, width="longest", format="classification")

model = AutoModelForTokenClassification.from_pretrained(arguments.model, id2label=dict(enumerate(TAGS)))
settings = TrainingArguments(
    arguments.out, num_train_epochs=arguments.epochs, learning_rate=arguments.learning_rate, report_to="none"
)
trainer = TaggerTrainer(model, settings, train_dataset=batches)

print(f"loss before: {trainer.evaluate(batches)['eval_loss']:.5f}")
trainer.train()
print(f"loss after: {trainer.evaluate(batches)['eval_loss']:.5f}")
trainer.save_model()
