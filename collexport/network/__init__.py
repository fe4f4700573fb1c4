"""Predicts which interface NCCL and gloo will choose, and whether that can work, without using torch."""
