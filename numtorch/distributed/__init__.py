"""Programs of several processes. Tensors travel by MPI on the CPU, and by NCCL between GPUs."""

from numtorch.distributed._backend import (
    Backend,
    get_default_backend_for_device,
    is_available,
    is_backend_available,
    is_gloo_available,
    is_mpi_available,
    is_nccl_available,
    is_ucc_available,
    is_xccl_available,
)
from numtorch.distributed._collectives import (
    all_gather,
    all_gather_into_tensor,
    all_reduce,
    all_to_all,
    all_to_all_single,
    barrier,
    broadcast,
    gather,
    monitored_barrier,
    reduce,
    reduce_scatter,
    reduce_scatter_tensor,
    scatter,
)
from numtorch.distributed._debug import DebugLevel, get_debug_level, set_debug_level, set_debug_level_from_env
from numtorch.distributed._errors import DistBackendError, DistError, DistNetworkError, DistStoreError
from numtorch.distributed._file_store import FileStore
from numtorch.distributed._group import ProcessGroup
from numtorch.distributed._messages import P2POp, batch_isend_irecv, irecv, isend, recv, send
from numtorch.distributed._objects import (
    all_gather_object,
    broadcast_object_list,
    gather_object,
    recv_object_list,
    scatter_object_list,
    send_object_list,
)
from numtorch.distributed._reduce_op import ReduceOp, reduce_op
from numtorch.distributed._reducer import GradBucket
from numtorch.distributed._store import HashStore, PrefixStore, Store
from numtorch.distributed._tcp_store import TCPStore
from numtorch.distributed._work import Work
from numtorch.distributed._world import (
    GroupMember,
    _rank_not_in_group,
    default_pg_timeout,
    destroy_process_group,
    get_backend,
    get_global_rank,
    get_group_rank,
    get_node_local_rank,
    get_process_group_ranks,
    get_rank,
    get_world_size,
    init_process_group,
    is_initialized,
    is_torchelastic_launched,
    new_group,
    new_subgroups,
    new_subgroups_by_enumeration,
)
from numtorch.distributed.device_mesh import DeviceMesh, init_device_mesh
from numtorch.errors import explain_missing_names as _explain_missing_names

group = GroupMember
all_gather_single, reduce_scatter_single = all_gather_into_tensor, reduce_scatter_tensor

_explain_missing_names(__name__)
