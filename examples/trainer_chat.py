"""Fine-tune a chat model on packed chats with Hugging Face's Trainer. It also runs under torchrun."""

import argparse

from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import agnostic_data as ad
import agnostic_torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", help="chats in the format of OpenAI, ShareGPT or Alpaca")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--length", type=int, default=1024)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--out", default="chat-model")
parser.add_argument("--resume", action="store_true")
arguments = parser.parse_args()


class ChatTrainer(agnostic_torch.TrainerMixin, Trainer):
    pass


model = AutoModelForCausalLM.from_pretrained(arguments.model)

corpus = ad.tokenize(arguments.path, arguments.model, schema=ad.Chat())
batches = ad.Batches(ad.pack(corpus, arguments.length), batch_size=4, format="transformers")

settings = TrainingArguments(arguments.out, num_train_epochs=arguments.epochs, logging_steps=1, report_to="none")
trainer = ChatTrainer(model, settings, train_dataset=batches)
trainer.train(resume_from_checkpoint=arguments.resume)
trainer.save_model()
