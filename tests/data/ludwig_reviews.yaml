# A whole Ludwig file: a text classifier that fine-tunes its encoder.
model_type: ecd
input_features:
  - name: review
    type: text
    encoder: {type: distilbert, trainable: true}
  - name: price
    type: number
output_features:
  - name: stars
    type: category
preprocessing:
  split: {type: random, probabilities: [0.8, 0.1, 0.1]}
backend:
  type: local
trainer:
  epochs: 2
  batch_size: 16
  effective_batch_size: 32
  early_stop: 3
  learning_rate: auto
  optimizer:
    type: adamw
    eps: 1e-6
    weight_decay: 0.01
  gradient_clipping:
    clipglobalnorm: 1.0
  learning_rate_scheduler:
    decay: linear
    warmup_fraction: 0.25
