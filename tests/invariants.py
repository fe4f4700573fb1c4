"""Checks what must hold for every report of every job, be it simulated or real."""


def violations(reports, min_lost_fraction):
    """`reports` are those of one run, in order. Each needs only `state` and `lost_fraction`."""
    has_started = False
    for number, report in enumerate(reports):
        if report["state"] == "healthy" and report["lost_fraction"] >= min_lost_fraction:
            yield f"report {number} is healthy, though {report['lost_fraction']:.1%} of the time is lost"
        if report["state"] == "starting" and has_started:
            yield f"report {number} returns to starting"
        has_started |= report["state"] != "starting"
