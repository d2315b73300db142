# @package _global_
method: gptq
bits: 4
sym: true
desc_act: true
damp: 0.01
