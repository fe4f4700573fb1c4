import pytest
from fastapi.testclient import TestClient

from collexport.hub import routes
from collexport.hub.jobs import Jobs


@pytest.fixture
def jobs():
    return Jobs(shared=True)


@pytest.fixture
def client(jobs):
    return TestClient(routes.application(routes.for_readers(jobs), routes.for_ranks(jobs, "secret")))
