"""How exact matrix products must be."""

float32_matmul = "highest"
cpu_rounds_to_bfloat16 = False  # whether it may, for float32 operands


def get_float32_matmul_precision() -> str:
    """What `set_float32_matmul_precision` last set; at first "highest"."""
    return float32_matmul


def set_float32_matmul_precision(precision: str) -> None:
    """With "high" or "medium", a GPU may round float32 operands to TF32's 10 bits of mantissa, for its tensor cores."""
    global float32_matmul
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"set_float32_matmul_precision(): expected 'highest', 'high' or 'medium', got {precision!r}")
    float32_matmul = precision
