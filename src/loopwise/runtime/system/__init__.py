"""All that differs between operating systems. Each module here defines the same names.

`posix` serves Linux and macOS. The `.ll` file of the same name gives `pool.ll` its threads.
"""

import sys

if sys.platform == "win32":
    from loopwise.runtime.system import windows as system
else:
    from loopwise.runtime.system import posix as system

__all__ = ["system"]
