# When there is no time for a sweep: Prodigy finds its own rate.
optimizer: {type: prodigy, betas: [0.8, 0.99], use_bias_correction: true, safeguard_warmup: true}
schedule: {type: wsd, decay: 30%}
clip: {global_norm: 1.0}
