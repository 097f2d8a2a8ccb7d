# Exact erasure of any images. The encoder is public and stays frozen, so there is nothing to train.
#
#   otk attach --config exact --data DIRECTORY
#   otk unlearn --samples deleted.csv
mode: exact
model:
  # For less than a quarter of the cost, and less accuracy, use vit_small_patch16_224.augreg_in21k_ft_in1k.
  network: transformers/facebook/dinov2-base
  pretrained: true
