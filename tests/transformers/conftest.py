from tests.mirror.conftest import gate, spy

__all__ = ["gate", "spy"]
