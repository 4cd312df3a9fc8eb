"""The tests, and every way in which each library is run in them."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

KIB, MIB = 1 << 10, 1 << 20

Case = tuple[str, int]  # a test and a size
Environment = dict[str, str]
Memories = tuple[str, ...]


class Test(NamedTuple):
    sizes: list[int]  # unless others are asked for
    unit: str
    convert: Callable[[int, float], float]  # from a size and nanoseconds per operation


TESTS = {
    "lat": Test([8, 64, KIB, 64 * KIB], "ns", lambda size, ns: ns),
    "rate": Test([8], "M/s", lambda size, ns: 1e3 / ns),
    "bw": Test([64 * KIB, MIB], "GB/s", lambda size, ns: size / ns),
    "get": Test([8, 64 * KIB], "ns", lambda size, ns: ns),
    "fadd": Test([8], "ns", lambda size, ns: ns),
}
PUTS = ("lat", "rate", "bw")
BOTH, HEAP, USER = ("heap", "user"), ("heap",), ("user",)

LOOPBACK = {
    "UCX_TLS": "sm,self",
    "FI_PROVIDER": "shm,tcp,ofi_rxm",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
}
NO_CMA = {
    "UCX_TLS": "posix,sysv,self",
    "FI_SHM_DISABLE_CMA": "1",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_smsc": "^cma",
}
# Open MPI 5's launcher uses the loopback interface only where there is no other.
LOOPBACK_ONLY = ("unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


@dataclass(eq=False)
class Entry:
    """One idiom of one contestant in one memory mode. A table row is the best of several."""

    name: str
    adapter: str  # empty where a linked archive holds the adapter
    variant: str
    memory: str
    tests: tuple[str, ...] = tuple(TESTS)
    compiler: str = os.environ.get("CC", "cc")
    flags: tuple[str, ...] = ()
    launcher: tuple[str, ...] = ()
    env: Environment = field(default_factory=dict)
    startup: float = 0.05  # rough seconds per launch, for planning
    label: str = ""
    # For each round: nanoseconds per operation, and the hop times before and after.
    samples: dict[Case, list[tuple[float, ...]]] = field(default_factory=dict)
    errors: dict[Case, str] = field(default_factory=dict)


def entries(name: str, adapter: str, variant: str, memories: Memories, **rest: Any) -> list[Entry]:
    rest.setdefault("label", variant)
    return [Entry(name, adapter, variant, memory, **rest) for memory in memories]


def no_cma(found: list[Entry]) -> list[Entry]:
    """Adds twins that avoid cross-memory attach, which is often slower than two copies."""
    return found + [
        replace(e, label=e.label + "-nocma", env={**e.env, **NO_CMA}, samples={}, errors={})
        for e in found
    ]


def floors() -> list[Entry]:
    def shm(variant: str, memories: Memories, **rest: Any) -> list[Entry]:
        return entries("floor-shm", "floor_shm.c", variant, memories, **rest)

    return [
        *shm("push", BOTH),
        *shm("push", BOTH, label="push32", flags=("-DCELL_BYTES=32",), tests=("rate",)),
        *shm("split", BOTH, tests=("lat", "bw", "get")),
        *shm("bounce", BOTH, tests=("lat", "bw", "get")),
        *shm("naive", HEAP, tests=("lat", "rate")),
        *entries("floor-tcp", "floor_tcp.c", "eager", USER),
        *entries("floor-tcp-batched", "floor_tcp.c", "batched", USER, tests=("rate",)),
    ]


def link(prefix: Path | None, *libraries: str) -> tuple[str, ...]:
    if prefix is None:
        return libraries
    return (f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", *libraries)


def ucx(prefix: Path | None, suffix: str) -> list[Entry]:
    def both(name: str, memories: Memories, env: Environment) -> list[Entry]:
        common = dict(flags=link(prefix, "-lucp", "-lucs"), env=env)
        return [
            *entries(name + suffix, "ucx.c", "put", memories, **common),
            *entries(name + suffix, "ucx.c", "am", memories, tests=PUTS, **common),
        ]

    tcp = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    return no_cma(both("ucx-sm", BOTH, {})) + both("ucx-tcp", USER, tcp)


def ofi(prefix: Path | None, suffix: str) -> list[Entry]:
    def one(name: str, variant: str, **rest: Any) -> list[Entry]:
        # conda-forge ships the library alone; the system's headers fit it.
        flags = link(prefix, "-l:libfabric.so.1")
        return entries(name + suffix, "ofi.c", variant, USER, flags=flags, startup=0.25, **rest)

    return [
        *no_cma(one("ofi-shm", "shm")),
        *one("ofi-tcp", "rxm"),
        *one("ofi-tcp", "tcp", tests=(*PUTS, "get")),
    ]


def mpi(name: str, memories: Memories, rma_uses_cma: bool = False, **common: Any) -> list[Entry]:
    common["startup"] = 0.35
    rma = entries(name, "mpi.c", "rma", memories, **common)
    return [
        *(no_cma(rma) if rma_uses_cma else rma),
        *no_cma(entries(name, "mpi.c", "send", memories, tests=PUTS, **common)),
    ]


def openmpi(prefix: Path | None, suffix: str) -> list[Entry]:
    cc, run = ("mpicc.openmpi", "mpirun.openmpi")
    if prefix:
        cc, run = (f"{prefix}/bin/mpicc", f"{prefix}/bin/mpirun")
    env = {
        "OMPI_CC": Entry.compiler,
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader",
        "OMPI_MCA_coll": "^ucc,hcoll",
        "OMPI_MCA_mpi_yield_when_idle": "0",
    }
    options = ("--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2")
    launcher = (*(LOOPBACK_ONLY if prefix else ()), run, *options)
    common: dict[str, Any] = dict(compiler=cc, launcher=launcher)
    return [
        *mpi("openmpi" + suffix, HEAP, env={**env, "OMPI_MCA_osc": "sm"}, **common),
        *mpi("openmpi" + suffix, USER, True, env={**env, "OMPI_MCA_osc": "^ucx,sm"}, **common),
    ]


def mpich(prefix: Path | None, suffix: str) -> list[Entry]:
    cc, run = ("mpicc.mpich", "mpiexec.mpich")
    if prefix:
        cc, run = (f"{prefix}/bin/mpicc", f"{prefix}/bin/mpiexec")
    launcher = (run, "-launcher", "fork", "-iface", "lo", "-n", "2")
    env = {"MPICH_CC": Entry.compiler}
    return mpi("mpich" + suffix, BOTH, compiler=cc, launcher=launcher, env=env)


def photon(checkout: Path, suffix: str = "") -> list[Entry]:
    """The Rust endpoint through its adapter archive, and the classic C interface."""
    built = checkout / "target" / "release"
    rust = (f"{built}/libphoton_yardstick.a", "-Wl,--as-needed", "-lm", "-ldl", "-lpthread")
    classic = (f"-I{checkout}/photon-capi/include", f"-L{built}", f"-Wl,-rpath,{built}", "-lphoton")
    tcp = dict(env={"FI_PROVIDER": "tcp,ofi_rxm,net"}, startup=0.3)
    return [
        *entries("photon-shm" + suffix, "", "shm", BOTH, flags=rust),
        *entries("photon-tcp" + suffix, "", "fabric", USER, flags=rust, **tcp),
        *entries("libphoton-shm" + suffix, "libphoton.c", "shm", BOTH, flags=classic),
    ]


# Each library, with the file that shows that a prefix contains it.
LIBRARIES = [
    (ucx, "include/ucp/api/ucp.h"),
    (openmpi, "bin/ompi_info"),
    (mpich, "bin/mpichversion"),
    (ofi, "lib/libfabric.so.1"),
]


def contestants(
    checkout: Path | None, baseline: Path | None, prefix: Path | None, keep_system: bool
) -> list[Entry]:
    found = floors() + (photon(checkout) if checkout else [])
    if baseline:
        # It runs twice, so that the noise between two runs of one build is known.
        found += photon(baseline, "@before") + photon(baseline, "@again")
    for library, marker in LIBRARIES:
        in_prefix = prefix is not None and (prefix / marker).exists()
        if not in_prefix or keep_system:
            found += library(None, "")
        if prefix and in_prefix:
            found += library(prefix, "@" + prefix.name)
    return found
