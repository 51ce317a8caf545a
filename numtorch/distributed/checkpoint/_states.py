"""State dicts that are the same however a model is wrapped or sharded: keyed by the parameters' own names."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any, NamedTuple

from numtorch.aten.factories.constants import empty, zeros_like
from numtorch.autograd import no_grad
from numtorch.core import CPU, Tensor
from numtorch.core.pytree import map_tensors, tensors_in
from numtorch.distributed import _world
from numtorch.distributed._collectives import broadcast
from numtorch.distributed._objects import broadcast_object_list
from numtorch.distributed.tensor._dtensor import DTensor, distributed
from numtorch.nn.modules.module import Module
from numtorch.nn.parallel import DistributedDataParallel
from numtorch.optim import SGD
from numtorch.optim._elementwise import CountingOptimizer

_WRAPPED = "_orig_mod", "_fsdp_wrapped_module"


class Form(NamedTuple):
    is_whole: bool
    is_on_cpu: bool
    is_kept: bool  # on this rank

    def of(self, tree: Any) -> Any:
        """One tensor at a time, so that a GPU, or a rank that keeps nothing, never holds the whole."""

        def converted(tensor: Tensor) -> Tensor | None:
            tensor = tensor.detach().full_tensor() if self.is_whole and isinstance(tensor, DTensor) else tensor
            return None if not self.is_kept else tensor.cpu() if self.is_on_cpu else tensor

        return map_tensors(converted, tree)


def own_name(model: Module, path: str) -> str:
    """Without the steps through wrappers."""
    kept, module = [], model
    for name in path.split("."):
        while "_fsdp_wrapped_module" in module._modules and name != "_fsdp_wrapped_module":  # its keys leave that out
            module = module.module
        if name not in _WRAPPED and not (name == "module" and isinstance(module, DistributedDataParallel)):
            kept.append(name)
        if (child := module._modules.get(name)) is not None:
            module = child
    return ".".join(kept)


def _names(model: Module, optimizer: Any) -> tuple[list[str], list[Tensor]]:
    """Of the optimizer's parameters, in the order of their numbers."""
    known = {each: own_name(model, path) for path, each in model.named_parameters()}
    parameters = list(dict.fromkeys(each for group in optimizer.param_groups for each in group["params"]))
    if not all(each in known for each in parameters):
        raise ValueError("the optimizer has a parameter that is not the model's")
    return [known[each] for each in parameters], parameters


@no_grad()
def _starting_state(optimizer: Any, parameters: list[Tensor]) -> dict[Tensor, Any]:
    """What these would have after a step with no gradient, which a twin of the optimizer takes on copies."""
    twins = {each: zeros_like(each) for each in parameters}
    for each in twins.values():
        each.grad = zeros_like(each)
    twin = object.__new__(type(optimizer))
    vars(twin).update({name: each for name, each in vars(optimizer).items() if name != "step"}, _is_stepping=True)
    twin.state = defaultdict(dict)
    twin.param_groups = [
        group | {"params": [twins[x] for x in group["params"] if x in twins]} for group in optimizer.param_groups
    ]
    twin.step()
    for group in twin.param_groups:
        for each in group["params"]:
            if "step" in (state := twin.state[each]):
                state["step"] = state["step"] * 0
            if isinstance(twin, CountingOptimizer):  # the step has moved some of this on, such as NAdam's product
                state.update(twin._start(each, group))
    return {each: twin.state[twins[each]] for each in parameters if twin.state.get(twins[each])}


def by_name(model: Module, optimizer: Any, numbered: Any = None) -> dict[str, Any]:
    """A parameter that has no state yet gets its starting one here, so that a checkpoint has somewhere to load into."""
    (names, parameters), numbered = _names(model, optimizer), numbered or optimizer.state_dict()
    unstarted = [each for n, each in enumerate(parameters) if each.requires_grad and not numbered["state"].get(n)]
    started = _starting_state(optimizer, unstarted) if unstarted else {}
    states = ((name, numbered["state"].get(n) or started.get(parameters[n])) for n, name in enumerate(names))
    return {
        "state": {name: dict(state) for name, state in states if state},
        "param_groups": [group | {"params": [names[n] for n in group["params"]]} for group in numbered["param_groups"]],
    }


def _sharded_like(parameter: Tensor, key: str, value: Any) -> Any:
    is_whole = type(value) is Tensor and value.shape == parameter.shape and key != "step"
    if is_whole and isinstance(parameter, DTensor):
        return distributed(parameter._layout.part_of(value).to(parameter.device, copy=True), parameter._layout)
    return value.clone() if is_whole else value


def by_number(model: Module, optimizer: Any, named: dict[str, Any], is_strict: bool = True) -> dict[str, Any]:
    """Groups are matched by the names in them. Whole tensors are cut to this rank's rows. Others keep their state."""
    names, parameters = _names(model, optimizer)
    numbers, groups = {each: number for number, each in enumerate(parameters)}, []
    saved = {name: group for group in named["param_groups"] for name in group["params"]}
    if is_strict and (missing := [name for name in names if name not in saved]):
        raise ValueError(f"the optimizer's state dict has no parameter {missing[0]!r}")
    for group in optimizer.param_groups:
        own = [numbers[each] for each in group["params"]]
        source = next((saved[names[number]] for number in own if names[number] in saved), group)
        options = {key: each for key, each in source.items() if key != "params"}
        groups.append(copy.deepcopy(options) | {"params": own})
    state = {
        number: {key: _sharded_like(parameters[number], key, value) for key, value in named["state"][name].items()}
        for number, name in enumerate(names)
        if name in named["state"]
    }
    if isinstance(optimizer, SGD):  # it dampens all gradients but the first, and has no count to tell that one by
        for number in (number for group in groups if group["dampening"] for number in group["params"]):
            if (velocity := state.get(number, {}).get("momentum_buffer")) is not None and not velocity.any():
                del state[number]
    state |= {n: optimizer.state[x] for n, x in enumerate(parameters) if names[n] not in saved and x in optimizer.state}
    return {"state": state, "param_groups": groups}


def from_first_rank(tree: Any, group: Any = None) -> Any:
    """The first rank's tree on every rank, with its tensors on the CPU."""
    group = _world.own_group("broadcast_from_rank0", group)
    outline = [map_tensors(lambda each: empty(each.shape, dtype=each.dtype, device="meta"), tree)]
    broadcast_object_list(outline, group=group, group_src=0)
    given, device = iter(tensors_in(tree)), group._own_device()

    def received(meta: Tensor) -> Tensor:
        tensor = empty(meta.shape, dtype=meta.dtype, device=device) if group.rank() else next(given).to(device)
        broadcast(tensor, group=group, group_src=0)
        return tensor.to(CPU)

    return map_tensors(received, outline[0])
