"""The flags that every fleet command takes, before or after its name, and its connection to the cluster."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import click

from deviceplugin.cli.options import F, parsed_by
from deviceplugin.config.values import Period
from deviceplugin.fleet.kubectl import Api, ClusterError, Kubectl
from deviceplugin.fleet.members import Choice, Member, find_members
from deviceplugin.fleet.poll import Answer, poll
from deviceplugin.fleet.views import Filter
from deviceplugin.text import printable

_T = TypeVar("_T")

_SHOWN = ("kubeconfig", "context", "as")
_KUBECTL_FLAGS = (
    *_SHOWN,
    *("as-group", "as-uid", "cluster", "user", "server", "token", "tls-server-name"),
    *("certificate-authority", "client-certificate", "client-key", "cache-dir"),
)
_STATUS_TAKES, _EXEC_TAKES = 5.0, 120.0
_KEY = "fleet"


def _keep(context: click.Context, parameter: click.Parameter, value: Any) -> None:
    if value:
        given = context.meta.setdefault(_KEY, {})
        given[parameter.name] = (*given.get(parameter.name, ()), *value) if isinstance(value, tuple) else value


def _keep_period(context: click.Context, parameter: click.Parameter, text: str | None) -> None:
    _keep(context, parameter, parsed_by(Period.parse)(context, parameter, text))


def _option(*names: str, **settings: Any) -> Callable[[F], F]:
    return click.option(*names, **{"expose_value": False, "callback": _keep, **settings})


def fleet_options(function: F) -> F:
    options: list[Callable[[F], F]] = [
        _option("--selector", "-l", help="Only the nodes with these labels, as for kubectl."),
        _option("--node", multiple=True, help="Only this node. It can be a pattern, and be repeated."),
        _option("--resource", help="Only this resource. It can be a pattern."),
        _option("--namespace", "-n", help="Only the devices that are held in this namespace."),
        _option("--all-namespaces", "-A", is_flag=True, hidden=True),
        _option("--vm", help="Only the devices that this VM holds."),
        _option("--output", "-o", type=click.Choice(["text", "json", "yaml"]), help="yaml is for kubevirt-config."),
        _option("--request-timeout", metavar="DURATION", callback=_keep_period, help="For each node. Default: 5s."),
        _option("--plugin-namespace", help="Where the plugin's pods are, if you may not list pods everywhere."),
        _option("--insecure-skip-tls-verify", is_flag=True, hidden=True),
    ]
    for flag in _KUBECTL_FLAGS:
        names = (f"--{flag}", *["-s"] * (flag == "server"), f"kubectl_{flag.replace('-', '_')}")
        options.append(_option(*names, multiple=True, hidden=flag not in _SHOWN, help="As for kubectl."))
    for option in reversed(options):
        function = option(function)
    return function


class Session:
    """One run of a fleet command."""

    def __init__(self) -> None:
        given: Mapping[str, Any] = click.get_current_context().meta.get(_KEY, {})
        self.output: str = given.get("output", "text")
        self.filter = Filter(*(given.get(name, "") for name in Filter._fields))
        self.choice = Choice(given.get("selector", ""), given.get("node", ()), given.get("plugin_namespace", ""))
        self.status_deadline: float = given.get("request_timeout", _STATUS_TAKES)
        self.exec_deadline: float = given.get("request_timeout", _EXEC_TAKES)
        self._flags = ["--insecure-skip-tls-verify"] if "insecure_skip_tls_verify" in given else []
        for flag in _KUBECTL_FLAGS:
            self._flags += [f"--{flag}={value}" for value in given.get(f"kubectl_{flag.replace('-', '_')}", ())]

    @property
    def is_whole_fleet(self) -> bool:
        return not any(self.choice)

    @property
    def kubectl(self) -> Kubectl:
        return Kubectl(self._flags)

    def run(self, work: Callable[[Api], Awaitable[_T]]) -> _T:
        async def connected() -> _T:
            async with self.kubectl.api() as api:
                return await work(api)

        try:
            return asyncio.run(connected())
        except ClusterError as error:
            raise click.ClickException(printable(str(error))) from error

    async def members(self, api: Api) -> list[Member]:
        if found := await find_members(api, self.choice):
            return found
        raise ClusterError("no node has the plugin" if self.is_whole_fleet else "no chosen node has the plugin")

    async def answers(self, api: Api) -> list[Answer]:
        return await poll(api, await self.members(api), self.status_deadline, self.progress)

    @staticmethod
    def progress(done: int, of: int) -> None:
        if sys.stderr.isatty():
            click.echo("\r\x1b[K" + (f"{done} of {of} nodes" if done < of else ""), nl=False, err=True)
