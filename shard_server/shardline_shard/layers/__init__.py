"""The parts that a model is made of.

Each kind comes as a pair. A *spec* is built from config.json alone: it names the layer's tensors,
lists its matmuls, and loads it. The loaded *layer* holds one shard's weights, declares its cache
and runs the forward pass. `base.py` has the contract.

Here a layer is one half of a decoder block. Configs, flags and adapters number whole blocks, and
call those "layers" too, as transformers does.
"""
