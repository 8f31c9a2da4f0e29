"""The names that the weights in PEFT's files have in the live model, which include their adapter's."""

from typing import Any

from ckptd.errors import UnsupportedError, printable

_PREFIXES = {"ADALORA": "lora_", "LOHA": "hada_", "TRAINABLE_TOKENS": "trainable_tokens_"}
"""Of the attributes that hold a method's weights, where they do not begin with its own name."""
_ENCODED = ("P_TUNING", "MULTITASK_PROMPT_TUNING", "CPT")


def live_name(stored: str, adapter: str, config: dict[str, Any]) -> str:
    method, parts = str(config["peft_type"]), stored.split(".")
    if stored == "prompt_embeddings":
        if method in _ENCODED or config.get("prefix_projection"):
            raise UnsupportedError(
                f"the file of a {printable(method):.100} adapter has only the prompt that its encoder gave, and not "
                "the encoder's weights, so no training can resume from it; import that file alone"
            )
        return f"prompt_encoder.{adapter}.embedding.weight"
    if parts[-1] == "lora_magnitude_vector":  # DoRA's has since become a module
        return f"{stored}.{adapter}.weight"
    prefixes = _PREFIXES.get(method, f"{method.lower()}_"), _PREFIXES["TRAINABLE_TOKENS"]
    if holders := [end for end, part in enumerate(parts, 1) if part.startswith(prefixes)]:
        return ".".join([*parts[: holders[-1]], adapter, *parts[holders[-1] :]])
    copied = tuple(config.get("modules_to_save") or ())
    for end in range(1, len(parts)):
        if ".".join(parts[:end]).endswith(copied) and parts[end] != "original_module":
            rest = parts[end + (parts[end] == "modules_to_save") :]
            return ".".join([*parts[:end], "modules_to_save", adapter, *rest])
    return stored
