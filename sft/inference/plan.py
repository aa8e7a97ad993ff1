"""Generation's programs, compiled from shapes alone for `sft plan`."""

import logging
from typing import NamedTuple

from sft.inference.layout import stationary, weights_layout
from sft.inference.programs import Programs, Shape, with_cast_table
from sft.inference.sizes import Sizes, device_bytes
from sft.models.decoder import Decoder
from sft.setup.run_spec import RunSpec

log = logging.getLogger(__name__)


class GenerationStep(NamedTuple):
    bytes_per_device: dict[str, int]
    """Besides the weights."""
    hlo: str


def compile_generation(spec: RunSpec, model: Decoder, free_memory: float) -> dict[str, GenerationStep]:
    """The prefill and the decode step, with the batch that the run's scores or its report would have.

    `model` has shapes in place of weights, and `free_memory` is what a device has left beside them.
    """
    layout, config, length = weights_layout(spec), spec.config, spec.longest_row
    programs = Programs(with_cast_table(model, layout), stationary(layout))
    sizes = Sizes(programs, free_memory)
    log.info("Generation has room for %d sequences of %d tokens at once.", sizes.most_slots(length), length)
    shape = sizes.shape(sizes.most_slots(length) if config.all_eval_metrics else config.report_prompts, length)

    def measure(part: Shape, width: int) -> GenerationStep:
        compiled = programs.compile_forward(part, width)
        report = compiled.memory_analysis()
        temporaries = report.temp_size_in_bytes + report.output_size_in_bytes - report.alias_size_in_bytes
        # Prefill works on a copy of its slots.
        cache = sum(device_bytes(programs.shapes(each)) for each in {shape, part})
        parts = {"temporaries": temporaries, "program": report.generated_code_size_in_bytes, "KV cache": cache}
        return GenerationStep(parts, compiled.as_text())

    width = sizes.width(length, shape.capacity)
    prefilled = shape._replace(slots=sizes.prefill_rows(width, shape, shape.capacity) * sizes.replicas)
    return {"prefill": measure(prefilled, width), "generate": measure(shape, 1)}
