"""From Python bytecode to graphs, guards and side effects."""
