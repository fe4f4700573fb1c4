"""This code runs inside the training process. It needs only torch and the standard library."""
