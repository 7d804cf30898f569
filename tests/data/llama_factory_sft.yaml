# Supervised fine-tuning for LLaMA-Factory.
model_name_or_path: example/small-chat
stage: sft
do_train: true
finetuning_type: full
dataset: support_tickets
cutoff_len: 1024
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
learning_rate: 1.0e-5
num_train_epochs: 1.0
lr_scheduler_type: warmup_stable_decay
lr_scheduler_kwargs:
  decay_type: linear
warmup_ratio: 0.15
max_grad_norm: 0.5
bf16: true
