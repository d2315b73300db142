# @package _global_
method: awq
bits: 4
sym: false
