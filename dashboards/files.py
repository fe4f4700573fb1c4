"""Builds the contents of the generated files."""

import json

import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards import alerts, grafana, runbooks

_NOTICE = "# Written by `make dashboards` from dashboards/alerts.py.\n"


class _Readable(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = "|" if "\n" in text else ">" if "{{" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Readable.add_representer(str, _Readable.represent_text)


def generated() -> dict[str, str]:
    """Return each file's content, by its path from the repository's root."""
    rules = {"groups": [{"name": "collexport", "rules": alerts.rules()}]}
    resource = {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "PrometheusRule",
        "metadata": {"name": "collexport", "labels": {"app.kubernetes.io/name": "collexport"}},
        "spec": rules,
    }
    dashboard = json.dumps(grafana.dashboard(), cls=JSONEncoder, indent=2, sort_keys=True)
    return {
        "dashboards/collexport.json": dashboard + "\n",
        "dashboards/alerts.yml": _yaml(rules),
        "docker/kubernetes/prometheus-rule.yaml": _yaml(resource),
        "collexport/export/runbooks.html": runbooks.page(),
    }


def _yaml(document: object) -> str:
    return _NOTICE + yaml.dump(document, Dumper=_Readable, sort_keys=False, width=100)
