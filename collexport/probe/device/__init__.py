"""Times calls on an accelerator, where the host only queues them."""
