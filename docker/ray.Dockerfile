# The hub with Ray, for kuberay/hub.yaml. Build the hub's image first, and then, from the repository's root:
# docker build -f docker/ray.Dockerfile -t collexport-ray:0.1.0 .
FROM collexport-hub:0.1.0
USER root
# KubeRay's probes call wget, and it submits the hub through Ray's dashboard.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -r /var/lib/apt/lists \
    && pip install "ray[default]==2.61.0"
USER 10001
HEALTHCHECK NONE
ENTRYPOINT []
