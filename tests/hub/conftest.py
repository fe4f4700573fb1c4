import pytest
from fastapi.testclient import TestClient

from collexport.hub.api import app
from collexport.hub.jobs.registry import Jobs


@pytest.fixture
def jobs():
    return Jobs(shared=True)


@pytest.fixture
def client(jobs):
    return TestClient(app.application(app.for_readers(jobs), app.for_ranks(jobs, "secret")))
