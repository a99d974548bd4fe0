"""Taking the names of users and hosts out of a report, wherever they have got to."""

import contextlib
import os
import pwd
import re
from collections.abc import Collection
from typing import Any

from .problems import Report

# Any folder may be named after a user or a project, but for the system's own.
_FOLDERS = re.compile(r"(?<![\w./])(?!/(?:dev|proc|sys)/)(?:~\w*|\.{0,2})/(?:[^\s/'\"(),;:]+/)+")


def without_names(report: Report) -> Report:
    """Return a copy in which hosts are numbered, the user is <user>, and a path is only its last part."""
    users = {os.environ.get(name, "") for name in ("USER", "LOGNAME", "SLURM_JOB_USER")}
    with contextlib.suppress(KeyError):
        users.add(pwd.getpwuid(os.getuid()).pw_name)
    hosts = list(dict.fromkeys(each["host"] for each in report["ranks"]))
    places = {each["environment"].get("MPIGPUSHARE_CACHE_DIR", "") for each in report["ranks"]}
    return scrub(report, hosts, users, {*places, os.path.expanduser("~")})


def scrub(report: Report, hosts: list[str], users: Collection[str], folders: Collection[str]) -> Report:
    """`folders` go as a whole, whatever characters they have."""
    aliases = dict.fromkeys(users, "<user>")
    for name_of in (lambda host: host.partition(".")[0], str):  # a short name, unless it is another's whole name
        aliases |= {name_of(host): f"<host {number}>" for number, host in enumerate(hosts)}
    names = "|".join(
        map(re.escape, sorted((name for name in aliases if name and not name.isdecimal()), key=len, reverse=True))
    )
    word = re.compile(rf"(?<![^\W_])({names})(?:\.[\w-]+)*(?![^\W_])")  # with any domain

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(each) for key, each in value.items()}
        if isinstance(value, list):
            return [clean(each) for each in value]
        if not isinstance(value, str):
            return value
        for folder in sorted(folders, key=len, reverse=True):
            value = value.replace(folder, "/-/<folder>") if "/" in folder.strip("/.") else value
        value = _FOLDERS.sub(".../", value)
        return word.sub(lambda match: aliases[match[1]], value) if names else value

    return dict(clean(report))
