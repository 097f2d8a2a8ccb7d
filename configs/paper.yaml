# One-Turn Knockout as published: every input goes through the codebook, and a request only subtracts.
#
#   otk attach --config paper --model.weights model.ckpt --data DIRECTORY
mode: paper
tokens: 512
width: 64
# Whether subtraction forgets depends on this. With sharper assignment, the few retained samples on an erased class's
# tokens look like that class, and so do the new codewords.
temperature: 1.0
delta: 1.5
