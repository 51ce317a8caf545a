"""Saving on some ranks, and resuming on others."""

import argparse
import json
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from models import Net, adam, trained
from ranks import assert_close, on_ranks, run_on_ranks
from test_fsdp import sharded

import numtorch
import numtorch.distributed.checkpoint as dcp
from numtorch.distributed import fsdp
from numtorch.distributed.checkpoint import format_utils
from numtorch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from numtorch.distributed.fsdp import FullyShardedDataParallel as FSDP
from numtorch.nn.parallel import DistributedDataParallel

WRAPPINGS = {
    "sharded": sharded,
    "wrapped": lambda model: FSDP(model, auto_wrap_policy=fsdp.wrap.always_wrap_policy),
    "replicated": lambda model: numtorch.compile(DistributedDataParallel(model), backend="eager"),
    "alone": lambda model: model,
}
FIRST_VERSION = Path(__file__).with_name("checkpoint_v1")


class Training:
    def __init__(self, wrapping):
        self.model, self.is_shared = WRAPPINGS[wrapping](Net()), wrapping != "alone"
        self.optimizer = adam(self.model)

    def run(self, steps):
        return trained(self.model, self.is_shared, steps, self.optimizer)

    def state_dict(self, options=None):
        return dict(
            zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer, options=options), strict=True)
        )

    def load_state_dict(self, state, options=None):
        states = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **states, options=options)

    def assert_resumes(self):
        alone = Training("alone")
        alone.run(range(2))
        assert_close(self.run(range(2, 4)), alone.run(range(2, 4)))


def on_each_rank(body):
    body.body = body
    return body


@on_each_rank
def save(rank, size, wrapping, folder):
    training = Training(wrapping)
    training.run(range(2))
    dcp.save(
        {"training": training, "step": 2, f"of rank {rank}": [numtorch.ones(rank), {3: None}]}, checkpoint_id=folder
    )


@on_each_rank
def resume(rank, size, wrapping, folder):
    state = {"training": Training(wrapping), "step": 0, "of rank 1": []}
    dcp.load(state, storage_reader=dcp.FileSystemReader(folder))
    assert_close([state["step"], state["of rank 1"]], [2, [numtorch.ones(1), {3: None}]])
    state["training"].assert_resumes()


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        ((4, "sharded"), (2, "sharded")),
        ((2, "wrapped"), (4, "sharded")),
        ((2, "replicated"), (4, "wrapped")),
        ((4, "sharded"), (2, "replicated")),
    ],
    ids=str,
)
def test_resuming_at_another_world_size(saver, loader, tmp_path):
    for (size, wrapping), step in (saver, save), (loader, resume):
        run_on_ranks(size, step, {"wrapping": wrapping, "folder": tmp_path})


def test_version_1_opens_without_a_process_group(tmp_path):
    resume(0, 1, "alone", FIRST_VERSION)
    format_utils.dcp_to_torch_save(FIRST_VERSION, tmp_path / "whole.pt")
    training = Training("alone")
    training.load_state_dict(numtorch.load(tmp_path / "whole.pt")["training"])
    training.assert_resumes()


@on_ranks(2)
def test_whole_state_dicts_on_the_first_rank(rank, size):
    first = Training("sharded")
    first.run(range(2))
    state = first.state_dict(StateDictOptions(full_state_dict=True, cpu_offload=True))
    assert [*state["model"]] == ([] if rank else [*Net().state_dict()])
    with numtorch.device("meta"):
        model = sharded(Net())
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    dcp.state_dict.set_model_state_dict(model, state["model"], options=options)
    assert_close(model.state_dict(), first.model.state_dict())
    second = Training("wrapped")
    second.load_state_dict(state, options)
    second.assert_resumes()


@pytest.mark.parametrize("kind", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
@on_ranks(2)
def test_the_wrappers_own_state_dicts(rank, size, kind):
    first, second = Training("wrapped"), Training("wrapped")
    first.run(range(2))
    for each in first, second:
        FSDP.set_state_dict_type(each.model, fsdp.StateDictType[kind])
    second.model.load_state_dict(first.model.state_dict())
    state = FSDP.optim_state_dict(first.model, first.optimizer)
    second.optimizer.load_state_dict(FSDP.optim_state_dict_to_load(second.model, second.optimizer, state))
    second.assert_resumes()


@on_ranks(2)
def test_a_failure_on_one_rank_loses_nothing(rank, size, tmp_path):
    for value in 1.0, 2.0:
        dcp.save({"a": numtorch.tensor([value]), "b": numtorch.zeros(2)}, checkpoint_id=tmp_path)
    before = sorted(tmp_path.iterdir())
    assert len(before) == 2
    with pytest.raises(dcp.CheckpointException, match="failed on rank 1"):
        dcp.save({"a": numtorch.tensor([3.0])} | ({"f": lambda: 0} if rank else {}), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="has a checkpoint already"):
        dcp.save({}, storage_writer=dcp.FileSystemWriter(tmp_path, overwrite=False))
    assert sorted(tmp_path.iterdir()) == before
    state = {"a": numtorch.zeros(1), "b": numtorch.zeros(2 + rank)}
    with pytest.raises(
        dcp.CheckpointException, match=r"rank 1: .*'b' has the shape \[2\] in the checkpoint, and \[3\]"
    ):
        dcp.load(state, checkpoint_id=tmp_path)
    assert state["a"] == 0
    dcp.load({"a": state["a"]}, checkpoint_id=tmp_path)
    assert state["a"] == 2


PLAIN = {
    "milestones": Counter([2, 4]),
    "keys": {1: 2, "1": 3, "inner": {"[0]": 1}, "pairs": {(1, 2): 3}, "numpy": {np.int64(1): 0}},
    "nested": [[1, {}], [], [[{"a": ()}]], (1, [{2}])],
    "rates": [np.float64(0.5), np.float32(0.1), np.bool_(True), np.str_("a")],
    "arrays": (np.arange(6, dtype=np.uint32).reshape(2, 3).T, np.array(1.5), np.empty((0, 2))),
}


def test_plain_data_returns_as_it_was(tmp_path):
    dcp.save({"plain": PLAIN}, checkpoint_id=tmp_path)
    dcp.load(state := {"plain": None}, checkpoint_id=tmp_path)
    assert repr(state["plain"]) == repr(PLAIN)


def test_plain_containers_take_what_they_lack(tmp_path):
    saved = {"history": [{"loss": 2}, {"loss": 1, "best": True}], "seen": {0: 5, 1: 6}, "lists": {"a": [1]}}
    dcp.save(saved | {"part": {"step": 1, "weight": numtorch.ones(1)}}, checkpoint_id=tmp_path)
    state = {"history": [{"loss": 9}], "seen": {0: 0}, "lists": defaultdict(list), "part": {"step": 0}}
    dcp.load(state, checkpoint_id=tmp_path)
    assert state == saved | {"part": {"step": 1}}
    assert state["lists"]["new"] == []


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    dcp.save({"a": 1}, checkpoint_id=tmp_path)
    settings = {"settings": argparse.Namespace(rate=1)}
    with pytest.raises(dcp.CheckpointException, match=r"'settings' could not be loaded.*argparse.Namespace"):
        dcp.save(settings, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="'w' is on the meta device"):
        dcp.save({"w": numtorch.ones(1, device="meta")}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="top keys"):
        dcp.save({(1, 2): 3}, checkpoint_id=tmp_path)
    dcp.load(state := {"a": 0}, checkpoint_id=tmp_path)
    assert state == {"a": 1}
    with numtorch.serialization.safe_globals([argparse.Namespace]):
        dcp.save(settings, checkpoint_id=tmp_path)
        dcp.load(state := {"settings": None}, checkpoint_id=tmp_path)
    assert state == settings


def test_from_an_ordinary_file(tmp_path):
    numtorch.save({"model": Net().state_dict(), "step": 3}, tmp_path / "whole.pt")
    format_utils.torch_save_to_dcp(tmp_path / "whole.pt", tmp_path / "folder")
    dcp.load(state := {"model": {}, "step": 0}, checkpoint_id=tmp_path / "folder")
    assert_close(state, {"model": Net().state_dict(), "step": 3})


def test_an_optimizers_state_for_some_parameters():
    training, other = Training("alone"), Net()
    training.run(range(1))
    state = dcp.state_dict.get_optimizer_state_dict(other, numtorch.optim.AdamW(other.head.parameters(), 0.5))
    arguments = training.model, training.optimizer, state
    with pytest.raises(ValueError, match="has no parameter"):
        dcp.state_dict.set_optimizer_state_dict(*arguments)
    dcp.state_dict.set_optimizer_state_dict(*arguments, options=StateDictOptions(strict=False))
    steps = [int(training.optimizer.state[each]["step"]) for each in training.model.parameters()]
    assert (steps[0], set(steps[1:]), training.optimizer.param_groups[0]["lr"]) == (0, {1}, 0.5)


def edited(folder, **changes):
    index = folder / "index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | changes))


DAMAGE = {
    "no checkpoint of numtorch's": lambda folder: (folder / "index.json").unlink(),
    "It is PyTorch's": lambda folder: (folder / "index.json").rename(folder / ".metadata"),
    "is damaged": lambda folder: (folder / "index.json").write_text("{"),
    "version 2 of the format": lambda folder: edited(folder, version=2),
    "has no 'a'": lambda folder: edited(folder, entries={}),
    "outside its folder": lambda folder: edited(folder, entries={"x": {"parts": [["../other.pt", 0]]}}),
    "rank0.pt": lambda folder: next(folder.glob("*.pt")).unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_folder(message, tmp_path):
    dcp.save({"a": numtorch.ones(2)}, checkpoint_id=tmp_path)
    DAMAGE[message](tmp_path)
    with pytest.raises(dcp.CheckpointException, match=message):
        dcp.load({"a": numtorch.ones(2)}, checkpoint_id=tmp_path)


def resumed(folder, saved, model, optimizer):
    dcp.save(dict(zip("mo", get_state_dict(*saved), strict=True)), checkpoint_id=folder)
    dcp.load(state := dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])


@on_ranks(2)
def test_frozen_layers_keep_their_moments(rank, size, tmp_path):
    (model, optimizer), (twin, other) = ((each, adam(each)) for each in (sharded(Net()), sharded(Net())))
    trained(model, optimizer=optimizer)
    twin(numtorch.zeros(1, dtype=numtorch.int64)).sum().backward()
    model.blocks[1].requires_grad_(False), twin.blocks[1].requires_grad_(False)
    resumed(tmp_path, (model, optimizer), twin, other)
    model.requires_grad_(), twin.requires_grad_()
    assert_close(trained(twin, optimizer=other), trained(model, optimizer=optimizer))


@pytest.mark.parametrize("name", ["NAdam", "ASGD", "SGD", "Rprop", "Adagrad", "RAdam"])
def test_a_checkpoint_from_before_the_first_step(name, tmp_path):
    options = {"SGD": {"momentum": 0.9, "dampening": 0.5}, "ASGD": {"lambd": 0.5, "t0": -2}}.get(name, {})
    first, second = ((net, getattr(numtorch.optim, name)(net.parameters(), 0.1, **options)) for net in (Net(), Net()))
    resumed(tmp_path, first, *second)
    assert_close(*(trained(model, False, optimizer=optimizer) for model, optimizer in (first, second)), 0)


def test_the_files_of_a_killed_save_are_removed(tmp_path):
    for name in "0123456789ab-rank3.pt", "mine.pt":
        (tmp_path / name).touch()
    dcp.save({"x": numtorch.ones(1)}, checkpoint_id=tmp_path)
    assert (len(list(tmp_path.iterdir())), (tmp_path / "mine.pt").exists()) == (3, True)
