"""Defines the Grafana dashboard and the alert rules. `make dashboards` writes their files."""
