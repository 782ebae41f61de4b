import pytest

from jcomposer import JComposerError, JComposerWarning
from jcomposer.parallel import cluster
from jcomposer.parallel.cluster import Cluster, detect_cluster

TORCHRUN = {
    "RANK": 5,
    "WORLD_SIZE": 8,
    "LOCAL_RANK": 1,
    "LOCAL_WORLD_SIZE": 4,
    "MASTER_ADDR": "a",
    "MASTER_PORT": 29500,
}
MPI = {
    "OMPI_COMM_WORLD_RANK": 3,
    "OMPI_COMM_WORLD_SIZE": 4,
    "OMPI_COMM_WORLD_LOCAL_RANK": 1,
    "OMPI_COMM_WORLD_LOCAL_SIZE": 2,
    "PMIX_NAMESPACE": "prterun-a-4242@1",
}
MPI_4 = MPI | {"OMPI_MCA_orte_hnp_uri": "1531576320.0;tcp://127.0.0.1,192.0.2.1,192.0.2.9:34911"}
SBATCH = {"SLURM_JOB_ID": 77, "SLURM_NTASKS": 11, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0}
FIRST_TASK = SBATCH | {
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NUM_TASKS": 11,
    "SLURM_STEP_NODELIST": "gpu[007-009]",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
}
SRUN = FIRST_TASK | {"SLURM_PROCID": 9, "SLURM_LOCALID": 1, "SLURM_NODEID": 2}


@pytest.fixture(autouse=True)
def dev(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_DEV", tmp_path)
    return tmp_path


def detect(base, **changes):
    return detect_cluster({name: str(value) for name, value in (base | changes).items() if value is not None})


def place(found):
    return found.rank, found.size, found.local_rank, found.local_size


def host(found):
    return found.coordinator.rpartition(":")[0]


@pytest.mark.parametrize(
    "environ",
    [
        {},
        {"RANK": "", "WORLD_SIZE": ""},
        {"WORLD_SIZE": 1},
        {"MASTER_ADDR": "a", "MASTER_PORT": 1},
        {"JOB_COMPLETION_INDEX": 3},
        {"JOB_COMPLETION_INDEX": 3, "WORLD_SIZE": 1},
        SRUN | {"RANK": 0, "WORLD_SIZE": 1},
        SBATCH,
        FIRST_TASK | {"SLURM_STEP_NUM_TASKS": 1},
        FIRST_TASK | {"SLURM_STEP_ID": 4294967290},
    ],
)
def test_a_single_process(environ):
    assert detect(environ) is None


def test_a_pty_shell_is_one_process_but_an_srun_from_it_is_not(dev):
    assert detect(FIRST_TASK, SLURM_PTY_PORT=40119).size == 11
    (dev / "tty").touch()
    assert detect(FIRST_TASK, SLURM_PTY_PORT=40119) is None


def test_torchrun_comes_first_then_open_mpi():
    assert detect(SRUN | MPI_4 | TORCHRUN) == Cluster(5, 8, 1, 4, "a:29500", None, None)
    assert place(detect(SRUN | MPI_4)) == (3, 4, 1, 2)
    assert place(detect(SRUN)) == (9, 11, 1, 3)


def test_the_local_numbers_may_be_left_out():
    bare = TORCHRUN | {"LOCAL_RANK": None, "LOCAL_WORLD_SIZE": None}
    assert place(detect(bare, RANK=None, JOB_COMPLETION_INDEX=6)) == (6, 8, 0, 1)
    assert place(detect(bare, MASTER_ADDR="localhost")) == (5, 8, 5, 8)
    assert place(detect(SRUN, RANK=9, WORLD_SIZE=11)) == place(detect(SRUN, WORLD_SIZE=11)) == (9, 11, 1, 3)


@pytest.mark.parametrize(
    ("changes", "coordinator", "loopback"),
    [
        ({"MASTER_ADDR": "localhost"}, "127.0.0.1:29500", True),
        ({"MASTER_ADDR": "::1"}, "[::1]:29500", True),
        ({"MASTER_ADDR": "[2001:db8::1]"}, "[2001:db8::1]:29500", False),
        ({"TORCHELASTIC_USE_AGENT_STORE": True}, "a:29501", False),
        ({"TORCHELASTIC_USE_AGENT_STORE": True, "MASTER_PORT": 65535}, "a:65534", False),
        ({"TORCHELASTIC_USE_AGENT_STORE": False}, "a:29500", False),
        ({"TORCHELASTIC_USE_AGENT_STORE": True, "JAX_COORDINATOR_ADDRESS": "b:7"}, "b:7", False),
        ({"JAX_COORDINATOR_ADDRESS": "[::1]:7", "MASTER_ADDR": None, "MASTER_PORT": None}, "[::1]:7", True),
    ],
)
def test_addresses(changes, coordinator, loopback):
    found = detect(TORCHRUN | changes)
    assert (found.coordinator, found.bind_address) == (coordinator, coordinator if loopback else None)


def test_where_open_mpi_s_processes_meet():
    assert host(detect(MPI_4)) == "192.0.2.1"
    assert host(detect(MPI, OMPI_MCA_orte_hnp_uri="1.0;tcp6://[fe80::b9b,2001:db8::2]:43370")) == "[2001:db8::2]"
    assert host(detect(MPI, MASTER_ADDR="b")) == "b"
    assert detect(MPI_4, MASTER_ADDR="b", MASTER_PORT=7).coordinator == "b:7"
    assert detect(MPI_4, OMPI_COMM_WORLD_LOCAL_SIZE=4).bind_address.startswith("127.0.0.1:")
    assert detect(MPI_4).coordinator != detect(MPI_4, PMIX_NAMESPACE="prterun-a-4243@1").coordinator


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[007-009,012],x3", "gpu007"), ("a[1-2]b[3-4]", "a1b3"), ("x3,g[1-2]", "x3"), ("n-[5,7]-ib", "n-5-ib")],
)
def test_slurm_s_processes_meet_on_the_first_node(nodes, first):
    assert host(detect(SRUN, SLURM_STEP_NODELIST=nodes)) == first


def test_a_slurm_step_has_a_port_of_its_own():
    assert detect(SRUN).coordinator == detect(FIRST_TASK).coordinator
    assert len({detect(SRUN, SLURM_JOB_ID=job, SLURM_STEP_ID=step) for job in (77, 78) for step in (0, 1)}) == 4
    assert detect(SRUN, MASTER_ADDR="b", MASTER_PORT=7).coordinator == "b:7"
    assert detect(FIRST_TASK, SLURM_STEP_TASKS_PER_NODE=11).bind_address.startswith("127.0.0.1:")


@pytest.mark.parametrize(
    ("environ", "visible", "gpus"),
    [
        (TORCHRUN, "4,5,6,7", (1,)),
        (TORCHRUN, "0,1,2,3,4,5,6,7", (2, 3)),
        (MPI_4, "GPU-a, GPU-b,-1,3", (1,)),
        (TORCHRUN, "5", None),
        (TORCHRUN, "", None),
        (TORCHRUN | {"JAX_LOCAL_DEVICE_IDS": 3}, "0,1,2,3", None),
        (TORCHRUN | {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}, "0,1,2,3", None),
        (SRUN, "0,1,2", (1,)),
        (SRUN | {"SLURM_GPUS_PER_TASK": 3}, "0,1,2", None),
        (SRUN | {"SLURM_TRES_PER_TASK": "cpu=4,gres/gpu=3"}, "0,1,2", None),
        (SRUN | {"SLURM_TRES_BIND": "gres/gpu:per_task:3"}, "0,1,2", None),
        (SRUN | {"SLURM_GPUS_PER_TASK": 1, "SLURM_GPU_BIND": "verbose,none"}, "0,1,2", (1,)),
        (SRUN | {"SLURM_GPUS_PER_TASK": 4} | TORCHRUN, "0,1,2,3", (1,)),
    ],
)
def test_gpus_are_dealt_unless_someone_has_done_so(environ, visible, gpus):
    assert detect(environ, CUDA_VISIBLE_DEVICES=visible).gpus == gpus


def test_gpus_are_counted_in_dev(dev):
    for name in ("0", "1", "2", "3", "4", "ctl", "-uvm"):
        (dev / f"nvidia{name}").touch()
    assert detect(MPI_4).gpus == (2, 3)
    assert detect(MPI_4, CUDA_VISIBLE_DEVICES="").gpus is None
    with pytest.warns(JComposerWarning, match="1 idle"):
        assert detect(MPI_4, OMPI_COMM_WORLD_LOCAL_RANK=0).gpus == (0, 1)


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"RANK": 1}, "WORLD_SIZE is not"),
        (SBATCH | {"WORLD_SIZE": 11}, "RANK is not set"),
        (TORCHRUN | {"RANK": 8}, "RANK=8 and WORLD_SIZE=8"),
        (TORCHRUN | {"RANK": -1}, "RANK=-1 must be"),
        (TORCHRUN | {"LOCAL_RANK": None}, "LOCAL_RANK is not set"),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": None}, "LOCAL_WORLD_SIZE is not"),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": 9}, "LOCAL_WORLD_SIZE=9 and WORLD_SIZE=8"),
        (TORCHRUN | {"MASTER_ADDR": None}, "Set MASTER_ADDR"),
        (TORCHRUN | {"MASTER_ADDR": "a:1"}, "MASTER_ADDR=a:1"),
        (TORCHRUN | {"MASTER_PORT": None}, "MASTER_PORT is not set"),
        (TORCHRUN | {"MASTER_PORT": 0}, "MASTER_PORT=0"),
        (TORCHRUN | {"JAX_COORDINATOR_ADDRESS": "a"}, "JAX_COORDINATOR_ADDRESS=a"),
        (MPI, "-x MASTER_ADDR="),
        (MPI_4 | {"OMPI_COMM_WORLD_RANK": 0, "OMPI_MCA_orte_local_daemon_uri": "1.1;"}, "-x MASTER_ADDR="),
        (SRUN | {"WORLD_SIZE": 4}, "WORLD_SIZE is 4, but 11"),
        (SRUN | {"SLURM_PROCID": 0}, "Export MASTER_ADDR"),
        (SRUN | {"SLURM_STEP_NODELIST": None}, "SLURM_STEP_NODELIST is not set"),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, "SLURM_STEP_NUM_TASKS=11 .* disagree"),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "4x2"}, "SLURM_STEP_TASKS_PER_NODE=4x2"),
    ],
)
def test_incomplete_or_contradictory_variables_are_named(environ, message):
    with pytest.raises(JComposerError, match=message):
        detect(environ)


def test_jax_s_own_address_alone_starts_no_cluster_and_says_so():
    with pytest.warns(UserWarning, match="this process trains alone"):
        assert detect_cluster({"JAX_COORDINATOR_ADDRESS": "127.0.0.1:1234"}) is None
