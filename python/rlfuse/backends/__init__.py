"""Where the ops run: plain torch, SIMD kernels or GPU kernels, behind one interface."""

from rlfuse.backends._select import active_backend, use_backend

__all__ = ["active_backend", "use_backend"]
