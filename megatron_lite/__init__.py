"""A Megatron-style toolchain for continued pretraining."""
