import pytest

from jev_gguf import JevError
from jev_gguf.workers.devices import build_device_environments, parse_devices
from tests.helpers import NOUL, run_server


def get_visible_devices(devices, **environment):
    return [
        variables["CUDA_VISIBLE_DEVICES"]
        for variables in build_device_environments(parse_devices(devices), environment)
    ]


def test_devices_assigns_one_gpu_per_process_in_pci_bus_order():
    assert get_visible_devices("1, 0,CPU") == ["1", "0", "-1"]
    assert build_device_environments(["1"], {}) == [
        {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "1", "GGML_VK_VISIBLE_DEVICES": "1"}
    ]


@pytest.mark.parametrize(
    ("devices", "visible_devices", "expected"),
    [("3", "2,3", ["3"]), ("0,1", "2,3", ["2", "3"]), ("0", "GPU-9f3a", ["GPU-9f3a"]), ("cpu", "", ["-1"])],
)
def test_devices_respects_existing_cuda_visible_devices(devices, visible_devices, expected):
    assert get_visible_devices(devices, CUDA_VISIBLE_DEVICES=visible_devices) == expected


@pytest.mark.parametrize(("devices", "visible_devices"), [("5", "2,3"), ("0,1", "1"), ("0", ""), ("0", "-1")])
def test_devices_rejects_hidden_gpu(devices, visible_devices):
    with pytest.raises(JevError, match="is outside CUDA_VISIBLE_DEVICES"):
        get_visible_devices(devices, CUDA_VISIBLE_DEVICES=visible_devices)


@pytest.mark.parametrize("devices", ["", "0,", "cuda:0", "-1", "0 1"])
def test_devices_rejects_invalid_syntax(devices):
    with pytest.raises(JevError, match="expected GPU indices"):
        parse_devices(devices)


@pytest.mark.slow
def test_serve_warns_when_gpu_is_not_detected(model_dir, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with run_server(model_dir, "--devices", 63, "--threads", 1) as server:
        server.post_decision({"state": "", "questions": NOUL})
        assert "THE GPU IS NOT USED" in server.read_log()
