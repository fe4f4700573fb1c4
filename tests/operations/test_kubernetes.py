import json
import re

import pytest
import yaml
from kubernetes_validate import validate
from kubernetes_validate.utils import ValidationError

from collexport import settings
from collexport.cli.main import build_parser
from tests.harness import ROOT

# The oldest that the manifests are meant for, and the newest that the validator knows.
VERSIONS = ("1.27", "1.37")
OPERATOR = "monitoring.coreos.com/v1"


def resources():
    files = sorted((ROOT / "docker" / "kubernetes").iterdir())
    found = [resource for path in files for resource in yaml.safe_load_all(path.read_text())]
    return {f"{resource['kind']}/{resource['metadata']['name']}": resource for resource in found}


def variables(workload):
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    return {item["name"]: item.get("value") or item["valueFrom"] for item in container["env"]}


def operator_errors(node, custom):
    """kubernetes-validate passes over custom resources. These checks are made from their CRDs."""
    typed, run = [], []
    for resource in custom:
        kind, text = resource["kind"], json.dumps(resource)
        module = f"@kubernetes-models/prometheus-operator/{OPERATOR}/{kind}"
        typed.append(f'export const {kind}: import("{module}").I{kind} = {text};')
        run.append(f'new (await import("{module}")).{kind}({text}).validate();')
    return node("keys.ts", "\n".join(typed)) + node("values.mjs", "\n".join(run))


@pytest.mark.parametrize("version", VERSIONS)
def test_the_manifests_pass_kubernetes_schemas(version):
    for resource in resources().values():
        if resource["apiVersion"] != OPERATOR:
            validate(resource, version, strict=True)
    misspelt = resources()["Deployment/collexport"]
    misspelt["spec"]["replica"] = 1
    with pytest.raises(ValidationError):
        validate(misspelt, version, strict=True)


def test_the_custom_resources_pass_the_operators_schemas(node):
    monitor, rule = custom = [each for each in resources().values() if each["apiVersion"] == OPERATOR][::-1]
    assert operator_errors(node, custom) == ""
    monitor["spec"]["endpoints"][0]["interval"] = "15 seconds"
    rule["spec"]["groups"][0]["rules"][0]["annotation"] = {}
    errors = operator_errors(node, custom)
    assert "interval must match pattern" in errors
    assert "'\"annotation\"' does not exist" in errors


def test_the_job_and_prometheus_reach_the_hub_with_its_tokens():
    found = resources()
    hub, service, monitor = (
        found[f"{kind}/collexport"] for kind in ("Deployment", "Service", "ServiceMonitor")
    )
    of_job, of_hub = variables(found["Job/train"]), variables(hub)
    (port,), (endpoint,) = service["spec"]["ports"], monitor["spec"]["endpoints"]
    assert service["spec"]["selector"] == hub["spec"]["template"]["metadata"]["labels"]
    assert (monitor["spec"]["selector"]["matchLabels"], endpoint["port"]) == (
        service["metadata"]["labels"],
        port["name"],
    )
    assert endpoint["authorization"]["credentials"] == of_hub["COLLEXPORT_READ_TOKEN"]["secretKeyRef"]
    assert of_job["COLLEXPORT_HUB"] == f"http://{service['metadata']['name']}:{port['port']}"
    assert of_job["COLLEXPORT_TOKEN"] == of_hub["COLLEXPORT_TOKEN"]
    assert of_job["COLLEXPORT_NODE"] == {"fieldRef": {"fieldPath": "spec.nodeName"}}


@pytest.mark.parametrize(
    "labels",
    [
        {"job-name": "llama"},
        {"jobset.sigs.k8s.io/jobset-name": "llama", "job-name": "llama-workers-3"},
        {"training.kubeflow.org/job-name": "llama"},
    ],
    ids=["Job", "JobSet", "PyTorchJob"],
)
def test_the_jobs_env_gives_all_pods_one_name_whatever_has_made_them(monkeypatch, labels):
    monkeypatch.delenv("SLURM_JOB_NAME", raising=False)
    for name, source in variables(resources()["Job/train"]).items():
        if label := re.search(r"metadata\.labels\['(.*?)'\]", str(source)):
            monkeypatch.setenv(name, labels.get(label[1], ""))  # as Kubernetes does for a missing label
    assert settings.load({}, pytest.fail).job == "llama"


def test_the_recordings_outlive_the_hubs_pod():
    found = resources()
    hub = found["Deployment/collexport"]
    pod = hub["spec"]["template"]["spec"]
    (volume,), (mount,) = pod["volumes"], pod["containers"][0]["volumeMounts"]
    assert variables(hub)["COLLEXPORT_RECORDING_DIR"].startswith(f"{mount['mountPath']}/")
    assert mount["name"] == volume["name"]
    assert f"PersistentVolumeClaim/{volume['persistentVolumeClaim']['claimName']}" in found


def test_the_hub_on_ray_can_take_the_place_of_the_other():
    """The RayJob's own fields are not checked here, since its schema is in no package."""
    ray_job, claim, service = yaml.safe_load_all((ROOT / "docker" / "kuberay" / "hub.yaml").read_text())
    cluster, plain = ray_job["spec"]["rayClusterSpec"], resources()
    head, (workers,) = cluster["headGroupSpec"], cluster["workerGroupSpecs"]
    named = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "pod"}}
    for resource in (claim, service, *(named | {"template": group["template"]} for group in (head, workers))):
        validate(resource, VERSIONS[0], strict=True)
    arguments = build_parser().parse_args(ray_job["spec"]["entrypoint"].split()[1:])
    assert arguments.shards == workers["replicas"] * int(workers["rayStartParams"]["num-cpus"])
    assert variables({"spec": head}) == variables(plain["Deployment/collexport"])
    assert service["spec"]["selector"] == head["template"]["metadata"]["labels"]
    assert (service["metadata"], claim) == (
        plain["Service/collexport"]["metadata"],
        plain["PersistentVolumeClaim/collexport"],
    )
