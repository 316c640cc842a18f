"""compose.yaml forwards the environment variables of `jev-gguf serve`."""

import pytest
import yaml

from jev_gguf.cli.serve import command
from tests.helpers import REPOSITORY_ROOT

COMPOSE_PATH = REPOSITORY_ROOT / "compose.yaml"


@pytest.mark.parametrize("service_name", ["cpu", "cuda"])
def test_compose_forwards_every_serve_environment_variable(service_name):
    service = yaml.safe_load(COMPOSE_PATH.read_text())["services"][service_name]
    (port_mapping,) = service["ports"]
    serve_variables = {parameter.envvar for parameter in command.params if parameter.envvar}
    host_variables = {variable for variable in serve_variables if f"${{{variable}:-" in port_mapping}
    assert host_variables == {"JEV_HOST", "JEV_PORT"}
    forwarded_variables = {variable for variable in service["environment"] if variable.startswith("JEV_")}
    assert forwarded_variables == serve_variables - host_variables
