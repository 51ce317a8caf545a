import hashlib
import zipfile

import pytest
import torch

import numtorch
from numtorch import hub


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """Saved by PyTorch, with the start of its hash in its name."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    torch.save({"w": torch.tensor([1.0, 2.0])}, path := tmp_path / "net.pth")
    return path.rename(tmp_path / f"net-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth")


def test_a_download_is_kept_where_pytorch_finds_it(weights):
    loaded = hub.load_state_dict_from_url(weights.as_uri(), check_hash=True, progress=False)
    assert isinstance(loaded["w"], numtorch.Tensor) and loaded["w"].tolist() == [1, 2]
    weights.unlink()
    for library in (hub, torch.hub):
        assert library.load_state_dict_from_url(weights.as_uri())["w"].tolist() == [1, 2]


def test_a_wrong_hash_leaves_nothing_behind(weights, tmp_path):
    with pytest.raises(RuntimeError, match="does not start with 0000"):
        hub.load_state_dict_from_url(weights.as_uri(), tmp_path / "kept", check_hash=True, file_name="net-0000.pth")
    assert not list((tmp_path / "kept").iterdir())


def test_a_zipped_checkpoint_opens(weights, tmp_path):
    with zipfile.ZipFile(tmp_path / "net.zip", "w") as archive:
        archive.write(weights, "net.pth")
    assert hub.load_state_dict_from_url((tmp_path / "net.zip").as_uri())["w"].tolist() == [1, 2]
