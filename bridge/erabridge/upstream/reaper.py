"""Makes sure that no process of a server outlives the bridge, however the bridge ends."""

import contextlib
import os
import signal
import subprocess
import sys
from functools import cache
from typing import IO

if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    _EXTENDED_LIMITS, _KILL_ON_CLOSE, _SET_QUOTA_AND_TERMINATE = 9, 0x2000, 0x0101
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = wintypes.HANDLE
    _jobs: dict[int, wintypes.HANDLE] = {}

    def adopt(pid: int) -> None:
        """Put the process in a job, which Windows ends when our handle to it closes."""
        job = _jobs[pid] = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None))
        # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, whose flags follow two 64-bit times.
        limits = (ctypes.c_uint32 * (36 if sys.maxsize > 2**32 else 28))(0, 0, 0, 0, _KILL_ON_CLOSE)
        _kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        process = wintypes.HANDLE(_kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
        _kernel.AssignProcessToJobObject(job, process)
        _kernel.CloseHandle(process)

    def terminate(pid: int) -> None:
        kill(pid)

    def kill(pid: int) -> None:
        if job := _jobs.pop(pid, None):
            _kernel.CloseHandle(job)

else:
    # It remembers the last list of process groups that it was sent, and ends them when the bridge's pipe closes.
    _WATCHER = """
    while read -r line; do groups=$line; done
    [ -z "$groups" ] && exit
    for group in $groups; do kill -TERM "-$group"; done
    sleep 1
    for group in $groups; do kill -KILL "-$group"; done
    """
    _groups: set[int] = set()

    @cache
    def _watcher() -> tuple[subprocess.Popen[bytes], IO[bytes]]:
        process = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHER],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        assert process.stdin is not None
        return process, process.stdin

    def _report() -> None:
        with contextlib.suppress(BrokenPipeError):
            _watcher()[1].write(" ".join(map(str, _groups)).encode() + b"\n")

    def adopt(pid: int) -> None:
        """Watch over the process group that `pid` leads."""
        _groups.add(pid)
        _report()

    def terminate(pid: int) -> None:
        if pid in _groups:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGTERM)

    def kill(pid: int) -> None:
        if pid in _groups:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
            _groups.remove(pid)
            _report()
