"""Seeded random problems. Those of one series share an API and their kernels, and differ in sizes and data."""

import functools
import math
import random
from typing import Any, NamedTuple

import torch

from baracuda_triton.backends import can_run
from baracuda_triton.catalogue import SKUS
from baracuda_triton.planner import forced, plan_with, ranked_configs
from baracuda_triton.problem import ARITHMETIC, Grouping, device_for
from baracuda_triton.types import ActivationKind, ElementKind, FamilyKind
from baracuda_triton.verification import Workload
from tests.support.cases import Family, group_sizes, plant

from . import ON_GPU, apis

SERIES = 250  # one for each SKU, and then the other APIs in turn
PROBLEMS_IN_A_SERIES = 80 if ON_GPU else 2

_OTHER_APIS = (apis.gemm, apis.plans, apis.offsets, apis.linear, apis.gemm, apis.gemv, apis.lists)
_PAIRS = [*ARITHMETIC, *(pair for pair in ARITHMETIC if pair[0] is pair[1])]
_LARGEST_SIDE, _LARGEST_K, _LONG_K = (1500, 3000, 400_000) if ON_GPU else (90, 150, 17_000)


class Series(NamedTuple):
    api: Any
    family: Family
    subject: Any  # what the API is told: the SKU, or the family
    largest: tuple[int, int, int]
    batched: bool
    # Torch functions are made to use one config at every size. The other APIs size their workspace
    # before they see the operands, so they choose for themselves, among sizes near `largest`.
    config: Any


@functools.cache
def series(number):
    generator = random.Random(number)
    if number < len(SKUS):
        sku = SKUS[number]
        api, family, batched = apis.c_functions, _family_of(sku, generator), sku.family is not FamilyKind.PLAIN
    else:
        sku, api = None, _OTHER_APIS[number % len(_OTHER_APIS)]
        lap, place = divmod(number, len(_PAIRS))  # each lap gives a pair another API
        family = _random_family(api, *_PAIRS[(place + lap) % len(_PAIRS)], generator)
        batched = family.grouping is not Grouping.NONE or (api is not apis.linear and generator.random() < 0.5)
    m, n, k = (_log_uniform(generator, 8, limit) for limit in (_LARGEST_SIDE, _LARGEST_SIDE, _LARGEST_K))
    if number % 9 == 0 and family.grouping is Grouping.NONE:
        m, n, k = min(m, 40), min(n, 40), _LONG_K
    if api in (apis.c_functions, apis.plans):
        return Series(api, family, sku or family, (m, n, k), batched, None)
    rows, *others = family.fitted(m, n, k)
    typical = family.problem(device_for(), 1 if api is apis.gemv else rows, *others, batch=3 if batched else 1)
    configs = ranked_configs(typical)[: None if ON_GPU else 2]
    hopper = [config for config in configs if config.kernel == "tma"]
    config = generator.choice(hopper if hopper and generator.random() < 0.6 else configs)
    return Series(api, family, family, (2 * m, 2 * n, k) if ON_GPU else (m, n, k), batched, config)


def attempt(number, index):
    """Run and check one problem."""
    api, family, subject, largest, batched, config = series(number)
    generator = random.Random(f"{number} {index}")
    m, n, k = (generator.randint(size // 4 if size == _LONG_K else 1, size) for size in largest)
    if config is None:
        m, n, k = (generator.randint(size - size // 8, size) for size in largest)
    m, n, k = family.fitted(m, n, family.depth_for(config, k) if config else k)
    if family.features.get("scale_group") and k % 16 == 0 and k < 1024:
        k += 1024  # the torch functions would take a short last group for equal groups of another size
    batch = generator.randint(2, 4) if batched else 1
    shared = generator.choice(["", "", "a", "b"]) if api in (apis.gemm, apis.c_functions) else ""
    m = 1 if api is apis.gemv else m
    problem = family.problem(device_for(), m, n, k, batch=batch, gap=generator.randrange(3), shared=shared)
    sizes = group_sizes(family, problem, generator)
    in_place = problem.c == problem.d and not problem.gated and generator.random() < 0.3
    workload = Workload(problem, generator.getrandbits(32), sizes=sizes, in_place=in_place)
    hardship = generator.choice([None, None, _special_values, _subnormals, _cancelling])
    if hardship:
        hardship(workload, generator)

    def choose(asked, preference):
        if config is None or not can_run(asked, config):
            return None
        apis.dirty_the_allocator(plan_with(asked, config).workspace_bytes, asked.device.torch_device)
        return config

    try:
        workload.expectations  # noqa: B018 (first, so that nothing is allocated between the dirt and the call)
        with forced(choose):
            workload.check(api(workload, subject))
    except Exception as error:
        error.add_note(f"{api.__name__}: {family!r}, m={m}, n={n}, k={k}, batch={batch}, groups={sizes}")
        error.add_note(f"config={config}, in_place={in_place}, data={hardship and hardship.__name__}")
        error.add_note(f'reproduce: python -c "from {__name__} import attempt; attempt({number}, {index})"')
        raise


def _log_uniform(generator, low, high):
    return round(math.exp(generator.uniform(math.log(low), math.log(high))))


def _family_of(sku, generator):
    dtype, grouped = sku.element.dtype, sku.family is FamilyKind.GROUPED
    any_address = sku.element in (ElementKind.F32_STRICT, ElementKind.F64)
    return Family(
        sku.element.value,
        "even" if grouped else generator.choice(["even", "ragged", *["unaligned"] * any_address]),
        layout=sku.layout.value,
        out_dtype=dtype,
        c=generator.random() < 0.5,
        bias=(sku.bias_element.dtype if sku.bias_element else dtype) if sku.epilogue.has_bias else None,
        activation=sku.epilogue.activation and sku.epilogue.activation.value,
        grouping=Grouping.POINTER_ARRAY if grouped else Grouping.NONE,
    )


def _random_family(api, a_kind, b_kind, generator):
    def sometimes():
        return generator.random() < 0.35

    packed = b_kind.packing > 1
    groupings = {
        apis.offsets: [Grouping.ROWS, Grouping.COLUMNS, Grouping.ROWS if packed else Grouping.DEPTH],
        apis.lists: [Grouping.POINTER_ARRAY],
        apis.plans: [Grouping.NONE, Grouping.NONE if packed else Grouping.POINTER_ARRAY],
    }
    if (api is apis.lists and packed) or (api is apis.gemv and a_kind.packing > 1):
        a_kind = b_kind = generator.choice([ElementKind.F16, ElementKind.BF16])
        packed = False
    layouts = ["rcr", "rrr"] if api is apis.plans else ["rcr", "rcr", "rrr", "rrr", "crr", "ccr", "rcc"]
    features = {
        "layout": "rcr" if packed and api is apis.plans else generator.choice(layouts),
        "grouping": generator.choice(groupings.get(api, [Grouping.NONE])),
        "out_dtype": generator.choice(ARITHMETIC[a_kind, b_kind].outputs),
        "split_f32": a_kind is ElementKind.F32_STRICT and generator.choice([None, "split", "f16x3"]),
    }
    if a_kind is not ElementKind.BIN:
        features |= {
            "c": sometimes(),
            "scales": sometimes(),
            "bias": torch.float32 if sometimes() else None,
            "activation": generator.choice([None, None, *(kind.value for kind in ActivationKind)]),
            "gated": sometimes() and features["grouping"] is not Grouping.COLUMNS,
            "scale_group": generator.choice([0, 32, 64, 128]) if packed and a_kind is not b_kind else 0,
        }
        features["gated"] |= features["activation"] == "clamped_swiglu"
        if features["gated"] and features["grouping"] is Grouping.COLUMNS:
            features |= {"gated": False, "activation": None}
    edges = generator.choice(["even", "even", "ragged", "unaligned"])
    return Family(f"{a_kind}*{b_kind}", edges, **{name: value for name, value in features.items() if value})


def _special_values(workload, generator):
    for name in ("a", "b", "c", "bias"):
        if name in workload.buffers and workload.buffers[name].view.is_floating_point():
            values = generator.sample([torch.inf, -torch.inf, torch.nan, -0.0], 2)
            plant(workload.window(name, generator.choice(workload.parts)), values, generator)


def _subnormals(workload, generator):
    a = workload.buffers["a"].view
    if a.is_floating_point() and workload.problem.k < _LONG_K // 4:
        factor = torch.finfo(a.dtype).tiny / generator.choice([1, 8])
        a.copy_(a.double() * factor)
        workload.alpha /= max(factor, 2.0**-100)


def _cancelling(workload, _):
    """The second half of each sum takes the first away again."""
    for part in workload.parts if workload.problem.b.dtype.is_floating_point else ():
        a, b, half = workload.window("a", part), workload.window("b", part).mT, len(part.k) // 2
        a[..., half : 2 * half].copy_(-a[..., :half].double())
        b[..., half : 2 * half].copy_(b[..., :half].double().clone())
