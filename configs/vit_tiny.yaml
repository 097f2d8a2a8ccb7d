# An ImageNet ViT-Tiny, fine-tuned for one epoch on 16 patches. Pass it after `reference`.
#
#   otk fit --config reference --config vit_tiny --data DIRECTORY
model:
  network: vit_tiny_patch16_224.augreg_in21k_ft_in1k
  options:
    img_size: 64
training:
  lr: 0.0003
trainer:
  max_epochs: 1
