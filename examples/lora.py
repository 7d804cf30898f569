"""Fine-tunes distilgpt2 on Python's documentation, with LoRA and 8-bit Prodigy, in Trainer."""

import argparse
from pydoc_data.topics import topics

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from downslope.integrations.transformers import Trainer

RECIPE = {
    "optimizer": {"type": "prodigy_8bit", "d0": 1e-5},
    "schedule": "cosine",
    "clip": {"global_norm": 1.0},
}
CONTEXT = 64


def windows(tokenizer, texts):
    tokens = tokenizer(" ".join(" ".join(texts).split()), verbose=False).input_ids
    rows = torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)
    return [{"input_ids": row, "labels": row} for row in rows]


def data(tokenizer):
    """Training and held-out rows. Every tenth topic is held out."""
    texts = sorted(set(topics.values()))
    training = [text for at, text in enumerate(texts) if at % 10]
    return windows(tokenizer, training), windows(tokenizer, texts[::10])[::4][:32]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub's name or a folder")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--output", default="lora_run", help="where the adapter is saved")
    args = parser.parse_args()

    torch.manual_seed(0)
    training, held_out = data(AutoTokenizer.from_pretrained(args.model))
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=32, lora_alpha=32, fan_in_fan_out=True)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), adapter)
    trainer = Trainer(
        model,
        TrainingArguments(
            args.output,
            max_steps=args.steps,
            per_device_train_batch_size=4,
            logging_steps=10,
            save_strategy="no",
            dataloader_pin_memory=False,
        ),
        train_dataset=training,
        eval_dataset=held_out,
        recipe=RECIPE,
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    print(f"held-out loss: {after:.3f}, from {before:.3f}")
    print(f"The adapter is in {args.output}.")


if __name__ == "__main__":
    main()
