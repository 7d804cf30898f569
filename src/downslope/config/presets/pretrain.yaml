# Training from scratch: Muon for hidden matrices, and AdamW for the rest.
optimizer:
  type: muon
  lr: 0.02
  momentum: 0.9
  weight_decay: 0.01
  fallback: {type: adamw, lr: 6e-3, betas: [0.8, 0.95], weight_decay: 0}
schedule: {type: wsd, decay: 50%, warmup: {share: 0.02}}
clip: {global_norm: 1.0}
