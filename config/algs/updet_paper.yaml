# UPDeT with the reference implementation's settings. Best on a GPU.
extends: qmix_pymarl
agent: updet
mixer: vdn # QMIX's mixer fits one task only

transformer: { width: 32, heads: 3, feed_forward: 128, blocks: 2 }
