from tests.helpers import run_cli


def test_fit_plans_each_quant_without_download(tmp_path):
    result = run_cli("fit", "OneJev1.6:9b", env={"JEV_VRAM": "8G", "JEV_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"})
    plans = {line.split()[0]: line for line in result.stdout.splitlines()[2:]}
    assert list(plans) == ["F16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M"]
    assert "32 of 32 layers on the GPU, projector on the GPU" in plans["Q4_K_M"]
    assert "32 of 32" not in plans["F16"]
    assert not list(tmp_path.iterdir())


def test_fit_plans_publisher_only_quant():
    result = run_cli("fit", "OneJev1.7g:31b", "--quant", "iq3_m", "--vram", "16G")
    (plan,) = result.stdout.splitlines()[2:]
    assert plan.startswith("IQ3_M  14.41 GB  60 of 60 layers on the GPU")


def test_fit_reads_local_model_and_applies_flags(model_dir):
    result = run_cli("fit", str(model_dir), "--quant", "f32", "--vram", "4G", "--context", "4096", "--sequences", "3")
    (plan,) = result.stdout.splitlines()[2:]
    assert plan.startswith("F32")
    assert "context 4096, 3 sequences" in plan
