# Exact erasure of any texts. DIRECTORY holds train.csv and test.csv (or .jsonl), with the columns text and label.
#
#   otk attach --config exact_text --data.root DIRECTORY
#   otk unlearn --subjects alice --manifest DIRECTORY/train.csv    # this needs a column subject
mode: exact
model:
  network: text/sentence-transformers/all-MiniLM-L6-v2
  pretrained: true
data:
  class_path: otk.data.TextTable
