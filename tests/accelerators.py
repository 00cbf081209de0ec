"""Lower programs for a GPU or a TPU that is not there, and on request compile them too.

Lowering shows that every operation has a rule. Only the vendor's compiler shows that a kernel fits
on the chip and how much memory a program needs. Both compilers run without a device.
"""

import functools
import os

import jax
from jax.experimental import topologies

# NVIDIA's figures for an H100 SXM, in the form of XLA's GpuTargetConfigProto.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 85000000000  memory_bandwidth: 3350000000000
}
"""


@functools.cache
def _absent_device(platform):
    if platform == "cuda":
        found = topologies.get_topology_desc("", "cuda", target_config=H100, topology="1x1x1")
        return found.devices[0]
    # Without these, libtpu asks a cloud's metadata server what machine this is.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_LOG_DIR="disabled",
    )
    return topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]


class Accelerator:
    def __init__(self, platform, compiles):
        self.platform, self.compiles = platform, compiles
        self.backend = "gpu" if platform == "cuda" else platform

    def lower(self, function, *arguments):
        exported = jax.export.export(jax.jit(function), platforms=[self.platform])(*arguments)
        if self.compiles:
            self.compile(function, *arguments)
        return exported

    def compile(self, function, *arguments):
        mesh = jax.sharding.Mesh([_absent_device(self.platform)], ("device",))
        sharding = jax.NamedSharding(mesh, jax.P())
        shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            jax.eval_shape(lambda *same: same, *arguments),
        )
        # Without a device to try them on, XLA can pick a Triton tiling that does not compile.
        options = {"xla_gpu_enable_triton_gemm": False} if self.platform == "cuda" else {}
        return jax.jit(function).lower(*shapes).compile(options)
