# Training from scratch in fewer steps: NorMuon with cautious decay, and AdamW for the rest.
optimizer:
  type: normuon
  lr: 0.035
  momentum: 0.85
  weight_decay: 0.1
  cautious_decay: true
  fallback: {type: adamw, lr: 0.01, betas: [0.8, 0.95], weight_decay: 0}
groups:
  # The head comes first, so that an embedding which is tied to it keeps the lower rate.
  - {name: head, match: {role: head}, optional: true}
  - {name: embedding, match: {role: embedding}, lr_scale: 5, optional: true}
schedule: {type: wsd, decay: 40%, warmup: {share: 0.02}}
clip: {global_norm: 1.0}
