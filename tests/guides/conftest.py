import pytest

from tests.support.guides import Reader


@pytest.fixture
def real_models(request):
    return request.config.getoption("--real-models")


@pytest.fixture
def reader(tmp_path, real_models):
    reading = Reader(tmp_path, patience=3600 if real_models else 300)
    yield reading
    reading.stop_servers()
