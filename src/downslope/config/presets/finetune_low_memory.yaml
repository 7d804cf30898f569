# As finetune, in the least memory: 4-bit state, and no stored gradients.
optimizer: {type: adamw_4bit, lr: 1e-4, weight_decay: 0}
gradients: release # Call optimizer.backward(loss) in place of loss.backward().
schedule: {type: linear, warmup: {share: 0.05}}
clip: {global_norm: 1.0}
