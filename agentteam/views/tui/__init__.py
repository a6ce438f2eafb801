"""The live screen: a Textual program in a process of its own, so that nothing that befalls it touches the run.

`process` starts and ends that program, which is `__main__`. `app` takes keys and lays out `overview` and `step_view`.
They draw what `snapshot` has read from the store, `watcher` has listed on disk and `documents` has opened.
"""

from agentteam.views.tui.process import available, follow, watch

__all__ = ["available", "follow", "watch"]
