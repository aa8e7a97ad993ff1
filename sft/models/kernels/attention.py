"""Dispatch to an attention kernel. All kernels give the same values for tokens that are not padding."""

from dataclasses import dataclass

from jaxtyping import Array

from sft.models.kernels.mask import TokenPositions
from sft.models.kernels.native.attention import native_attention
from sft.models.kernels.tiled import tile_size, tiled_attention
from sft.models.spec import AttentionSpec

# Splash needs sequence lengths that are multiples of a TPU's 128 lanes.
SPLASH_MULTIPLE = 128


@dataclass(frozen=True)
class Kernel:
    """The kernels for the target `platform`, which is not the host's when planning for an accelerator."""

    platform: str = "cpu"
    is_fused: bool = False
    """Whether attention has a fused kernel."""
    interpret: bool = False
    """Emulates the fused kernel, for tests."""
    unsupported_reason: str | None = None
    """Why the kernel is not a fused one, if the user did not ask for plain JAX."""
    groups_experts: bool = False
    """Whether routed experts use a grouped matmul, and not a loop over tiles."""
    generation: int = 0
    """The major number of a GPU's compute capability."""

    def name(self, q_length: int) -> str:
        """The kernel that runs when each device has `q_length` queries of a sequence."""
        if self.is_fused and self.platform != "tpu":
            return "triton" if self.platform == "gpu" else "native"
        return "splash" if self.is_fused and q_length % SPLASH_MULTIPLE == 0 else "dot_product"

    def run(
        self,
        q: Array,
        k: Array,
        v: Array,
        q_positions: TokenPositions,
        kv_positions: TokenPositions,
        spec: AttentionSpec,
        sinks: Array | None = None,
    ) -> Array:
        """Attention on one device's shard of the arrays. Pallas is slow to import, so it is imported on first use."""
        name = self.name(q.shape[1])
        if name == "splash":
            from sft.models.kernels.splash import splash_attention

            return splash_attention(q, k, v, q_positions, kv_positions, spec, self.interpret, sinks)
        if name == "triton":
            from sft.models.kernels.triton import triton_attention

            return triton_attention(q, k, v, q_positions, kv_positions, spec, self.generation, self.interpret, sinks)
        if self.platform == "cpu":
            # The tiles are too small to gain from bfloat16, and each would pay for its conversions.
            wide_q, wide_k, wide_v = (x.astype("float32") for x in (q, k, v))
            run = native_attention if name == "native" else self.run_portable
            return run(wide_q, wide_k, wide_v, q_positions, kv_positions, spec, sinks).astype(q.dtype)
        return self.run_portable(q, k, v, q_positions, kv_positions, spec, sinks)

    def run_portable(
        self,
        q: Array,
        k: Array,
        v: Array,
        q_positions: TokenPositions,
        kv_positions: TokenPositions,
        spec: AttentionSpec,
        sinks: Array | None = None,
    ) -> Array:
        return tiled_attention(q, k, v, q_positions, kv_positions, spec, tile_size(self.platform, k.shape[1]), sinks)


PORTABLE = Kernel()
