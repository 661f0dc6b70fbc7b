from loopwise.kernel.printer import format_ir

__all__ = ["format_ir"]
