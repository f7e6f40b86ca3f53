"""What `convert` did to a model."""

import dataclasses


@dataclasses.dataclass
class ConversionReport:
    """Each linear layer of the model is in exactly one of the first three, and each other weight matrix in `left`."""

    converted: dict[str, str] = dataclasses.field(default_factory=dict)  # why it is not quantised, if that was asked
    quantized: dict[str, str] = dataclasses.field(default_factory=dict)  # its format
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)  # why it is untouched
    fused: dict[str, str] = dataclasses.field(default_factory=dict)  # by layer: what joined its product
    unsearched: dict[str, str] = dataclasses.field(default_factory=dict)  # by module: why fusions were not sought
    left: dict[str, str] = dataclasses.field(default_factory=dict)  # by parameter: why it is not ours

    def __str__(self) -> str:
        from tabulate import tabulate  # slow to import

        outcomes = {what: found for what, found in dataclasses.asdict(self).items() if found}
        rows = [(name or "(the model)", what, why) for what, found in outcomes.items() for name, why in found.items()]
        totals = f"{len(self.converted)} converted, {len(self.quantized)} quantized, {len(self.skipped)} skipped"
        totals += "".join(f", {len(outcomes[what])} {what}" for what in ("fused", "left") if what in outcomes)
        return f"{tabulate(rows, tablefmt='plain', disable_numparse=True)}\n{totals}".strip()
