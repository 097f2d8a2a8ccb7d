# A VQ-GAN on faces, with one directory per person, such as the ORL faces. It needs the extra `images`.
#
#   otk fit --config vqgan --data DIRECTORY --data.holdout 0.3 --out vqgan.ckpt
#   otk attach --model.weights vqgan.ckpt --data DIRECTORY --data.holdout 0.3
#   otk unlearn --classes s7
#   otk audit --data DIRECTORY --data.holdout 0.3
#
# On LFW, in color and with a GPU:
#   otk fit --config vqgan --data LFW --model.mean 0.5 0.5 0.5 --model.image_size 64 --model.crop 0.5
model:
  network: vqgan
  options: {widths: [16, 32, 32]}
  image_size: 32
  mean: [0.5]
data:
  init_args: {batch_size: 14}
training: {lr: 0.002, weight_decay: 0}
trainer: {max_epochs: 60, limit_val_batches: 0, enable_checkpointing: false}
