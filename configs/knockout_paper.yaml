# The experiments of One-Turn Knockout, over five seeds. It needs a GPU. The paper gives no training settings, so these
# are OTK's, and each method is tuned on another class.
#
# Its table 1, CIFAR-10's trucks, on one backbone from mobilenetv2_100 and resnet18 to resnet152:
#   otk benchmark --config knockout_paper --model.network mobilenetv2_100
# Table 2, a random class of CIFAR10, CIFAR20, CIFAR100, Flowers or Pets:
#   otk benchmark --config knockout_paper --model.network resnet34 --data Pets --scenarios '[{draw: 1}]'
# Figure 3, 15 sequential requests on CIFAR100, Flowers or Pets:
#   otk benchmark --config knockout_paper --model.network resnet50 --data CIFAR100 --scenarios '[{draw: 15, sequential: true}]'
model: {network: resnet18, pretrained: true}
data:
  class_path: CIFAR10
  init_args: {augment: true}
training: {lr: 0.001}
trainer: {max_epochs: 10, precision: bf16-mixed, limit_val_batches: 0}
seeds: [0, 1, 2, 3, 4]
scenarios:
  - {classes: [truck], tune_on: [ship]}
modes: [paper, knockout]
methods:
  - Retrain
  - Finetune
  - {class_path: Fisher, init_args: {samples: 1000}}
  - SSD
  - LFSSD
  - Lipschitz
  - Amnesiac
  - NegGrad
  - BadTeacher
  - UNSIR
