"""Fine-tune a classifier of sentence pairs with Hugging Face's Trainer.

python trainer_pairs.py data/entailment.jsonl
"""

import argparse

from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

import agnostic_data as ad
import agnostic_torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", help="records with a premise, a hypothesis and a label, which is numbered from 0")
parser.add_argument("--model", default="google-bert/bert-base-uncased")
parser.add_argument("--length", type=int, default=128)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--learning-rate", type=float, default=5e-5)
parser.add_argument("--out", default="pair-classifier")
arguments = parser.parse_args()


class PairTrainer(agnostic_torch.TrainerMixin, Trainer):
    pass


# The format joins the two texts as the tokenizer would, and cuts the longer one first.
corpus = ad.tokenize(arguments.path, arguments.model, schema=ad.Pair("premise", "hypothesis"), columns=["label"])
rows = ad.pad(corpus, arguments.length, overflow="truncate")
batches = ad.Batches(rows, 8, width="longest", format="classification")

num_labels = int(corpus.column("label").max()) + 1
model = AutoModelForSequenceClassification.from_pretrained(arguments.model, num_labels=num_labels)
settings = TrainingArguments(
    arguments.out, num_train_epochs=arguments.epochs, learning_rate=arguments.learning_rate, report_to="none"
)
trainer = PairTrainer(model, settings, train_dataset=batches)

print(f"loss before: {trainer.evaluate(batches)['eval_loss']:.5f}")
trainer.train()
print(f"loss after: {trainer.evaluate(batches)['eval_loss']:.5f}")
trainer.save_model()
