optimizer:
  type: adamw
  lr: 3e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1
clip: {global_norm: 1.0}
