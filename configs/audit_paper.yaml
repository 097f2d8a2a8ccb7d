# Yong, Ong and Chan, tables 4 to 10: ResNet-18 on CIFAR-10, with the published settings and no tuning. It needs a GPU.
# The network starts from 30 epochs on CIFAR-100, which come first. The other audit_* recipes are passed after this one.
#
#   otk fit --model.network cifar/resnet18 --data CIFAR100 --data.augment --training.optimizer sgd --training.lr 0.1 --training.weight_decay 5e-4 --training.schedule constant --trainer.max_epochs 30 --out backbone.ckpt
#   otk benchmark --config audit_paper --model.backbone backbone.ckpt
model:
  network: cifar/resnet18
data:
  class_path: CIFAR10
  init_args: {batch_size: 128, augment: true}
training:
  optimizer: sgd
  lr: 0.01
  weight_decay: 5.0e-4
  schedule: constant
  patience: 10  # the paper stops early, and does not state the criterion
trainer:
  max_epochs: 50
scenarios:
  - {classes: [airplane]}  # the paper does not name the class
methods:
  - {class_path: SCRUB, init_args: {forget_batch_size: 128, batch_size: 128}}
  - Amnesiac
  - BoundaryShrink
  - UNSIR
  - {class_path: SSD, init_args: {baseline: retained, batch_size: 128}}
  - POURP
  - POURD
