data: self
samples: 32
length: 512
