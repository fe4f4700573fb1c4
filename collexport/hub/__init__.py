"""The hub is the service that ranks send their events to. It never runs inside a training process."""
