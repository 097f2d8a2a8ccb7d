# A small CNN from scratch, for 32×32 images. Pass it after `reference`, whose other settings it keeps.
#
#   otk fit --config reference --config small_cnn --data DIRECTORY
model:
  network: small_cnn
  pretrained: false
  image_size: 32
training:
  lr: 0.004
trainer:
  max_epochs: 3
