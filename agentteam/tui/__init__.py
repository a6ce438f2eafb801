"""The live screen. It reads the store and the steps' folders, and nothing that befalls it touches the run.

`showing` runs the loop on a `tty`; `app` takes keys and lays out `header`, `roster` and `reading`;
those draw what `glance` has read from the store and `folders` has seen on disk.
"""

from agentteam.tui.showing import follow, watch
from agentteam.tui.tty import available

__all__ = ["available", "follow", "watch"]
