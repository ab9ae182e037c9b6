"""Simulators that step all their copies as tensors. Workers never load this: it imports torch."""
