from tests.mover.conftest import nodes, tiering

__all__ = ["nodes", "tiering"]
