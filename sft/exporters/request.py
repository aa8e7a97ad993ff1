"""What an export is asked to write. Loads no JAX."""

from dataclasses import dataclass

from sft.errors import UserError

FORMATS = ("transformers", "peft", "gguf", "maxtext")
DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
QUANTIZATIONS = (*DTYPES.values(), "q8_0", "q4_0")


@dataclass(frozen=True)
class Request:
    format: str = "transformers"
    dtype: str | None = None
    """None keeps the run's values exactly."""
    scan_layers: bool = True
    """For MaxText: stack the layers."""

    @classmethod
    def of(
        cls,
        format: str | None,
        merge: bool,
        weight_dtype: str | None,
        quantization: str | None,
        scan_layers: bool = True,
    ) -> "Request":
        format, quantization = (
            (format or ("transformers" if merge else "peft")).lower(),
            quantization and quantization.lower(),
        )
        for key, value, choices in [
            ("format", format, FORMATS),
            ("weight_dtype", weight_dtype, DTYPES),
            ("quantization", quantization, QUANTIZATIONS),
        ]:
            if value not in (None, *choices):
                raise UserError(f"{key}={value}: expected one of {', '.join(choices)}.")
        if not merge and format != "peft":
            raise UserError(f"merge=false writes a PEFT adapter, so it cannot go with format={format}.")
        if quantization and (format != "gguf" or weight_dtype):
            raise UserError(f"quantization={quantization} needs format=gguf, and takes the place of weight_dtype.")
        if not scan_layers and format != "maxtext":
            raise UserError("scan_layers=false needs format=maxtext.")
        if format == "gguf":
            return cls(format, quantization or DTYPES[weight_dtype or "float32"])
        return cls(format, weight_dtype, scan_layers)
