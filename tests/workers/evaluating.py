"""Evaluates tiny models with real Trainers. Run as a script, it is one of two ranks and writes what it found."""

import functools
import json
import os
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
import trl

import agnostic_data as ad
import agnostic_torch

DOCUMENTS = [[3 + (7 * number + at) % 50 for at in range(2 + number * 5 % 9)] for number in range(9)]
CONDITIONS = [document[::-1][:4] for document in DOCUMENTS]
LABELS = {"classes": [number % 3 for number in range(9)], "numbers": [number / 4 for number in range(9)]}
GENERATING = {"predict_with_generate": True, "generation_max_length": 5}


class Trainer(agnostic_torch.TrainerMixin, transformers.Trainer):
    pass


class Seq2SeqTrainer(agnostic_torch.TrainerMixin, transformers.Seq2SeqTrainer):
    pass


class SFTTrainer(agnostic_torch.TrainerMixin, trl.SFTTrainer):
    pass


def model_for(task):
    torch.manual_seed(0)
    if task == "pairs":
        sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2, "initializer_factor": 3.0}
        config = transformers.T5Config(vocab_size=60, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config).eval()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=60, pad_token_id=0, initializer_range=0.5, use_cache=False, **sizes)
    if task in LABELS:
        config.num_labels = 3 if task == "classes" else 1
        return transformers.LlamaForSequenceClassification(config).eval()
    return transformers.LlamaForCausalLM(config).eval()


def batches_for(task, batch_size, **options):
    if task == "pairs":
        corpus = ad.Corpus.from_tokens(DOCUMENTS, conditions=CONDITIONS, eos=1, pad=0)
        return ad.Batches(ad.pad(corpus, 16), batch_size, format="encoder_decoder", **options)
    if task in LABELS:
        options = {**options, "last": "drop"} if task == "numbers" else options  # Training would learn its filler.
        records = [{"input_ids": ids, "label": label} for ids, label in zip(DOCUMENTS, LABELS[task], strict=True)]
        corpus = ad.tokenize(records, "bytes", schema=ad.Tokens(), columns=["label"])
        return ad.Batches(ad.pad(corpus, 16, eos=False, pad_id=0), batch_size, format="classification", **options)
    layout = {"padded": ad.pad, "packed": ad.pack, "blocks": functools.partial(ad.blocks, tail="drop")}[task]
    rows = layout(ad.Corpus.from_tokens(DOCUMENTS, pad=0), 10)
    return ad.Batches(rows, batch_size, format="transformers", **options)


def findings(folder, batch_size, batch_options, **settings):
    """For each task, the loss and what `compute_metrics` and `predict` gave."""
    settings = {"output_dir": folder, "use_cpu": True, "disable_tqdm": True, "report_to": [], **settings}
    found = {}
    for task in ("padded", "packed", "blocks", "classes", "numbers", "pairs"):
        scored = []

        def score(given, scored=scored):
            scored.append([given.label_ids.tolist(), len(given.predictions), len(given.inputs), len(given.losses)])
            return {}

        options = {"include_for_metrics": ["inputs", "loss"], **settings}
        if task == "pairs":
            kind, arguments = Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments(**GENERATING, **options)
        else:
            kind, arguments = Trainer, transformers.TrainingArguments(**options)
        trainer = kind(model_for(task), arguments, compute_metrics=score)
        batches = batches_for(task, batch_size, **batch_options)
        loss = trainer.evaluate(batches)["eval_loss"]
        predicted = trainer.predict(batches)
        losses = [loss, predicted.metrics["test_loss"]]
        found[task] = {"losses": losses, "scored": scored, "predictions": predicted.predictions.tolist()}

    steps = []

    def score_batch(given, compute_result):
        steps.append([given.label_ids.tolist(), given.inputs["labels"].tolist(), compute_result])
        return {"steps": len(steps)} if compute_result else None

    arguments = transformers.TrainingArguments(batch_eval_metrics=True, include_for_metrics=["inputs"], **settings)
    trainer = Trainer(model_for("classes"), arguments, compute_metrics=score_batch)
    metrics = trainer.evaluate(batches_for("classes", batch_size, **batch_options))
    found["by batch"] = {"steps": steps, "counted": metrics["eval_steps"]}

    letters = tokenizers.Tokenizer(tokenizers.models.BPE({"<pad>": 0, "<eos>": 1}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="<pad>", eos_token="<eos>")
    arguments = trl.SFTConfig(bf16=False, **settings)
    both = {task: batches_for(task, batch_size, **batch_options) for task in ("padded", "packed")}
    trainer = SFTTrainer(model_for("padded"), arguments, train_dataset=both["padded"], processing_class=tokenizer)
    metrics = trainer.evaluate(both)
    found["sft"] = {"losses": [metrics["eval_padded_loss"], metrics["eval_packed_loss"]]}
    return found


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    found = findings(str(folder), 4, {"width": "longest"}, ddp_backend="gloo")  # At last, rank 1 has only filler.
    (folder / f"{rank}.json").write_text(json.dumps(found))
    torch.distributed.barrier()
    os._exit(0)  # Gloo's threads can outlive their group, and then they sometimes abort Python's exit.
