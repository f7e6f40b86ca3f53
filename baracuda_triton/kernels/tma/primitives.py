"""Hopper's warp roles, barriers and clusters, in PTX. Gluon has no clusters before Triton 3.7, stops a whole warp
group round each of its barrier calls, and takes half a microsecond to hand out roles.

The kernel is compiled for four warps and launched with more: `runtime/ptx.py` makes each group of four a block of its
own to Triton's code. Lines that start with `//!` set registers that it adds for that, and for the operands that Gluon's
loads and products lack. Addresses lie in shared memory that the launch reserves after Triton's.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..gluon_helpers import sync_warps, tma_load

_FIRST_THREAD = gl.constexpr("mov.b32 x, %tid.x; and.b32 x, x, 127; setp.eq.s32 p, x, 0; ")


@gluon.jit
def reserved(nbytes: gl.constexpr) -> gl.tensor:
    """The address of the block's last `nbytes` of shared memory."""
    end: gl.constexpr = "{ .reg .b32 x; mov.b32 x, %dynamic_smem_size; mov.b32 $0, global_smem; add.s32 $0, $0, x; }"
    return gl.inline_asm_elementwise(end, "=r", [], gl.int32, True, 1) - nbytes


@gluon.jit
def warp_index() -> gl.tensor:
    """The shuffle tells the assembler that all of a warp's threads agree."""
    index: gl.constexpr = "mov.b32 $0, %tid.x; shr.u32 $0, $0, 5; shfl.sync.idx.b32 $0, $0, 0, 31, -1;"
    return gl.inline_asm_elementwise(index, "=r", [], gl.int32, False, 1)


@gluon.jit
def become_consumer(index: gl.tensor, registers: gl.constexpr) -> None:
    _execute("\n//! mov.b32 group, $1; mov.pred alone, 0;\n" + _with_registers("inc", registers), (index,))


@gluon.jit
def become_producer(registers: gl.constexpr) -> None:
    """For a whole warp group, whose warps then each work alone."""
    _execute("\n//! mov.pred alone, 1;\n" + _with_registers("dec", registers), ())


@gluon.jit
def prefetch_descriptors() -> None:
    """Those among the kernel's parameters. A descriptor's first use would otherwise wait for it."""
    _execute("elect.sync _|p, -1; \n//! prefetch descriptors\n", ())


@gluon.jit
def init(barrier: gl.tensor, arrivals: gl.tensor) -> None:
    _execute("elect.sync _|p, -1; @p mbarrier.init.shared::cta.b64 [$1], $2;", (barrier, arrivals))


@gluon.jit
def wait(barrier: gl.tensor, phase: gl.tensor) -> None:
    _execute("again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra.uni again;", (barrier, phase))


@gluon.jit
def arrive(barrier: gl.tensor) -> None:
    """Once for each warp."""
    _execute("elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [$1];", (barrier,))


@gluon.jit
def arrive_at(block: gl.tensor, barrier: gl.tensor, wanted: gl.tensor) -> None:
    """The same, at that block of the cluster."""
    remote: gl.constexpr = "mapa.shared::cluster.u32 x, $2, $1; @p mbarrier.arrive.shared::cluster.b64 _, [x];"
    _execute("elect.sync _|p, -1; setp.ne.and.s32 p, $3, 0, p; " + remote, (block, barrier, wanted.to(gl.int32)))


@gluon.jit
def expect(barrier: gl.tensor, nbytes: gl.tensor) -> None:
    """Each warp arrives, and adds its bytes to those that the barrier waits for."""
    _execute("elect.sync _|p, -1; @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", (barrier, nbytes))


@gluon.jit
def publish_barriers() -> None:
    _execute("fence.mbarrier_init.release.cluster;", ())


@gluon.jit
def signal_meeting(name: gl.constexpr, threads: gl.constexpr) -> None:
    """A hardware barrier, which needs no setting up. `threads` counts those that signal and those that wait."""
    _execute("barrier.arrive $1, $2;", (name, threads))


@gluon.jit
def wait_at_meeting(name: gl.constexpr, threads: gl.constexpr) -> None:
    _execute("barrier.sync $1, $2;", (name, threads))


@gluon.jit
def clear(address: gl.tensor) -> None:
    _execute("st.shared.b32 [$1], 0;", (address,))


@gluon.jit
def lock(address: gl.tensor) -> None:
    """For a role, whose first thread holds it."""
    attempt: gl.constexpr = "mov.b32 x, 0; @p atom.acquire.cta.shared.exch.b32 x, [$1], 1; setp.ne.s32 q, x, 0;"
    _execute(
        ".reg .pred q; " + _FIRST_THREAD + "again: " + attempt + " vote.sync.any.pred q, q, -1; @q bra.uni again;",
        (address,),
    )
    sync_warps()


@gluon.jit
def unlock(address: gl.tensor) -> None:
    _execute("bar.warp.sync -1; " + _FIRST_THREAD + "@p st.release.cta.shared.b32 [$1], 0;", (address,))


@gluon.jit
def keep_apart() -> None:
    """Stops the compiler from merging this branch with one that is otherwise the same."""
    _execute("", ())


@gluon.jit
def join_cluster(blocks: gl.constexpr) -> None:
    """Every warp does this once, when it has no barriers left to set up."""
    if blocks > 1:
        _execute("barrier.cluster.arrive.relaxed.aligned;", ())


@gluon.jit
def wait_for_cluster(blocks: gl.constexpr) -> None:
    """A warp may do this once."""
    if blocks > 1:
        _execute("barrier.cluster.wait.aligned;", ())


@gluon.jit
def route_loads(barrier: gl.tensor, blocks: gl.constexpr, first: gl.tensor) -> None:
    """The barrier that the next loads signal. Unless `blocks` is 1, it is a mask of those to multicast to, from
    the cluster's `first` on."""
    setting: gl.constexpr = "mov.b32 landed, $1; cvt.u16.u32 receivers, $2; mov.b32 skew, 0;"
    _execute("\n//! " + setting + (" // multicast\n" if blocks > 1 else " // unicast\n"), (barrier, blocks << first))


@gluon.jit
def skewed(ring: gl.shared_memory_descriptor, nbytes: gl.tensor) -> gl.shared_memory_descriptor:
    """The buffer that starts so far into a ring: as the target of the next loads, or N side of the next products."""
    _execute("\n//! mov.b32 skew, $1;\n", (nbytes,))
    return ring.index(0)


@gluon.jit
def load(
    descriptor: tma.tensor_descriptor, corner: gl.tuple, target: gl.shared_memory_descriptor, stand_in: gl.tensor
) -> None:
    """`stand_in` is a barrier of Gluon's, which `route_loads` replaces."""
    tma_load(descriptor, corner, stand_in, target)


@gluon.jit
def send(values: gl.tensor, block: gl.tensor, address: gl.tensor, barrier: gl.tensor) -> None:
    """Write a warp group's 32-bit values to a block's shared memory. If it is another's, signal its barrier."""
    count: gl.constexpr = values.numel // 128
    operands = [values, block, address, barrier]
    gl.inline_asm_elementwise(_sending(count), _registers(count, 4 * count), operands, gl.int32, False, count)


@gluon.jit
def receive(like: gl.tensor, address: gl.tensor) -> gl.tensor:
    """What was sent to that address from a tensor of the same layout."""
    count: gl.constexpr = like.numel // 128
    addresses = gl.full(like.shape, address, gl.int32, like.type.layout)
    return gl.inline_asm_elementwise(_receiving(count), _registers(count, count), [addresses], like.dtype, False, count)


@gluon.jit
def put(addresses: gl.tensor, offsets: gl.tensor, values: gl.tensor) -> None:
    bits: gl.constexpr = values.dtype.primitive_bitwidth
    gl.inline_asm_elementwise(
        _putting(bits), "=r,r,r,r" if bits == 32 else "=r,r,r,h", [addresses, offsets, values], gl.int32, False, 1
    )


@gluon.jit
def copy_out(targets: gl.tensor, sources: gl.tensor, wanted: gl.tensor, nbytes: gl.constexpr) -> None:
    """From shared memory to global."""
    operands = [targets, sources, wanted.to(gl.int32)]
    gl.inline_asm_elementwise(_copying(nbytes), "=r,l,r,r", operands, gl.int32, False, 1)


@gluon.jit
def _execute(text: gl.constexpr, operands: gl.tuple) -> None:
    block: gl.constexpr = "{ .reg .pred p; .reg .b32 x; " + text + " }"
    gl.inline_asm_elementwise(block, _registers(1, len(operands)), operands, gl.int32, False, 1)


@gluon.constexpr_function
def _with_registers(change: str, count: int) -> str:
    return f"setmaxnreg.{change}.sync.aligned.u32 {count};"


@gluon.constexpr_function
def _registers(outputs: int, inputs: int) -> str:
    return ",".join(["=r"] * outputs + ["r"] * inputs)


@gluon.constexpr_function
def _putting(bits: int) -> str:
    return f"{{ .reg .b32 x; add.s32 x, $1, $2; st.shared.b{bits} [x], $3; }}"


@gluon.constexpr_function
def _copying(nbytes: int) -> str:
    kind, value = ("v4.b32", "{x0, x1, x2, x3}") if nbytes == 16 else (f"b{8 * nbytes}", "x0")
    moves = f"ld.shared.{kind} {value}, [$2]; @p st.global.{kind} [$1], {value};"
    return f"{{ .reg .pred p; .reg .b32 x<4>; setp.ne.s32 p, $3, 0; {moves} }}"


@gluon.constexpr_function
def _sending(count: int) -> str:
    """The operands are `count` of each: unused results, values, blocks, addresses and barriers."""
    store = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
    remote = f"mapa.shared::cluster.u32 x, x, ${2 * count}; mapa.shared::cluster.u32 y, ${4 * count}, ${2 * count};"
    places = [f"[x + {512 * i}], {_four(count + i)}" for i in range(0, count, 4)]
    near, far = (
        "".join(f"@p st.shared.v4.b32 {x}; " for x in places),
        "".join(f"@!p {store} {x}, [y]; " for x in places),
    )
    own = f".reg .pred p; mov.b32 y, %cluster_ctarank; setp.eq.s32 p, y, ${2 * count};"
    return f"{{ {_own_vector(3 * count)} {own} {near} {remote} {far} }}"


@gluon.constexpr_function
def _receiving(count: int) -> str:
    loads = (f"ld.shared.v4.b32 {_four(i)}, [x + {512 * i}];" for i in range(0, count, 4))
    return f"{{ {_own_vector(count)} {' '.join(loads)} }}"


@gluon.constexpr_function
def _own_vector(address: int) -> str:
    """Each of the 128 threads has 16 bytes in every 2048."""
    return f".reg .b32 x, y; mov.b32 x, %tid.x; and.b32 x, x, 127; mad.lo.s32 x, x, 16, ${address};"


@gluon.constexpr_function
def _four(first: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(4)) + "}"
