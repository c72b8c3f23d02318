"""Finds the LangGraph node in which a run's code is running, without importing the library.

A step's calls are known by their count. A graph that resumes from a checkpoint skips the nodes that
had ended, so each node's calls must be counted apart.
"""

import sys
from typing import NamedTuple


class GraphNode(NamedTuple):
    """One run of a node, in a graph that has a checkpointer."""

    task: str
    thread: object
    is_sync: bool
    """Whether the checkpoint that names the task was stored before the node began."""


def graph_node() -> GraphNode | None:
    module = sys.modules.get("langchain_core.runnables.config")
    variable = getattr(module, "var_child_runnable_config", None)
    config = (variable and variable.get()) or {}
    settings = config.get("configurable") or {}
    task = (config.get("metadata") or {}).get("langgraph_checkpoint_ns")
    if not task or not settings.get("__pregel_checkpointer"):
        return None
    return GraphNode(task, settings.get("thread_id"), settings.get("__pregel_durability") == "sync")
