# Adapting a trained model: AdamW at a low rate that falls to zero.
optimizer: {type: adamw, lr: 1e-4, weight_decay: 0}
schedule: {type: linear, warmup: {share: 0.05}}
clip: {global_norm: 1.0}
