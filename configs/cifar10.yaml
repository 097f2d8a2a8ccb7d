# Every method on CIFAR-10's trucks, reduced so that one CPU core finishes in under two hours. Pass it after
# `reference`. With a GPU, add `--config compare` for the published epochs on all of the data.
#
#   otk benchmark --config reference --config cifar10 --data DIRECTORY
scenarios:
  - {classes: [truck], tune_on: [ship]}
modes: [knockout, exact, paper]
methods:
  - Retrain
  - OutputMasking
  - POURP
  - SSD
  - LFSSD
  - NegGrad
  - {class_path: Fisher, init_args: {samples: 200}}
  - {class_path: Lipschitz, init_args: {subsample: 0.1}}
  - {class_path: BoundaryShrink, init_args: {subsample: 0.1}}
  - {class_path: POURD, init_args: {subsample: 0.1}}
  - {class_path: BadTeacher, init_args: {subsample: 0.1}}
  - {class_path: SCRUB, init_args: {subsample: 0.1}}
  - {class_path: UNSIR, init_args: {subsample: 0.1}}
  - {class_path: Finetune, init_args: {subsample: 0.1, epochs: 2}}
  - {class_path: NegGradPlus, init_args: {subsample: 0.1, epochs: 2}}
  - {class_path: Amnesiac, init_args: {subsample: 0.1, epochs: 2}}
  - {class_path: SalUn, init_args: {subsample: 0.1, epochs: 2}}
