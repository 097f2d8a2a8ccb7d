# Every method, and the proxy's modes. Pass it after a training recipe and the scenarios of a dataset.
#
#   otk benchmark --config digits --config compare
modes: [knockout, exact, paper]
methods:
  - Retrain
  - OutputMasking
  - Finetune
  - NegGrad
  - NegGradPlus
  - {class_path: Fisher, init_args: {samples: 200}}  # each sample costs one backward pass per class
  - SSD
  - LFSSD
  - Lipschitz
  - Amnesiac
  - BadTeacher
  - UNSIR
  - SCRUB
  - BoundaryShrink
  - POURP
  - POURD
  - SalUn
  - MSG
  - CT
