# A benchmark that a laptop runs in minutes: a small CNN on scikit-learn's digits. `compare` adds the other methods.
#
#   otk benchmark --config digits
model:
  network: small_cnn
  options: {width: 16}
  image_size: 8
data:
  class_path: otk.data.Digits
  init_args: {batch_size: 50}
training:
  lr: 0.01
trainer:
  max_epochs: 8
  limit_val_batches: 0
seeds: [0, 1, 2, 3, 4]
scenarios:
  - {classes: ["7"], tune_on: ["3"]}
  # The other scenario types:
  # - {share: 0.01}
  # - {classes: ["0", "1", "2"], sequential: true, tune_on: ["3"]}
