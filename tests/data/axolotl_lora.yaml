# A LoRA+ run for axolotl.
base_model: example/small-chat
adapter: lora
lora_r: 8
datasets:
  - path: data/support-tickets.jsonl
    type: alpaca
sequence_len: 1024
micro_batch_size: 2
gradient_accumulation_steps: 4
num_epochs: 2
optimizer: paged_adamw_8bit
learning_rate: 2e-4
lr_scheduler: cosine
cosine_min_lr_ratio: 0.1
warmup_ratio: 0.1
warmup_steps:
weight_decay: 0.01
loraplus_lr_ratio: 16
deepspeed:
