"""The system's limit on a process's open files, of which each connection takes one."""

import logging
import resource

log = logging.getLogger(__name__)

_OTHER_FILES = 256  # for children, the store, downloads and the like


def connections_that_fit(wanted: int, ports: int) -> int:
    """Raises the limit for `wanted` connections on each port. Where it cannot, the connections must be fewer."""
    needed, (soft, hard) = wanted * ports + _OTHER_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    allowed = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    if (fitting := max(allowed - _OTHER_FILES, allowed // 2) // ports) < wanted:
        log.warning("Only %d files may be open, so --max-connections is %d; raise `ulimit -Hn`", allowed, fitting)
    return min(fitting, wanted)
