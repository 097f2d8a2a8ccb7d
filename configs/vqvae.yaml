# A VQ-VAE on scikit-learn's digits. It needs the extra `images`.
#
#   otk fit --config vqvae --out vqvae.ckpt
#   otk attach --model.weights vqvae.ckpt --data Digits
#   otk unlearn --classes 7
#   otk audit --data Digits
model:
  network: vqvae
  options: {widths: [16, 32, 32], depth: 8}
  image_size: 16
  mean: [0.5]  # one value makes the images grayscale
data:
  class_path: Digits
  init_args: {batch_size: 32}
training: {lr: 0.003, weight_decay: 0}
trainer: {max_epochs: 30, limit_val_batches: 0, enable_checkpointing: false}
