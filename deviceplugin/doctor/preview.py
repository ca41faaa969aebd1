"""What provisioning would do to each card. It changes nothing."""

import asyncio
import contextlib

from deviceplugin.api import admin
from deviceplugin.api.results import CardPlan, Preview
from deviceplugin.api.status import Stage
from deviceplugin.config.schema import Config
from deviceplugin.config.settings import Settings
from deviceplugin.doctor.survey import look_once, surveyed_judge
from deviceplugin.host.scanner import Scanner
from deviceplugin.host.writer import programs
from deviceplugin.host.writer.client import give, writer
from deviceplugin.model import Holder
from deviceplugin.provision.orders import order_for


def preview(settings: Settings, config: Config) -> Preview:
    return asyncio.run(_preview(settings, config))


def _holder_names(settings: Settings) -> dict[str, str]:
    """Only the daemon knows pods by name."""
    with contextlib.suppress(admin.NoDaemon):
        status = admin.ask(settings.state_dir, admin.Request("status")).status
        held = {one.id: one.holder for one in (status.devices if status else ()) if one.holder}
        return {key: Holder("saved", one.namespace, one.pod, one.pod_uid).name for key, one in held.items()}
    return {}


async def _preview(settings: Settings, config: Config) -> Preview:
    engine, names = await look_once(settings, config, Scanner(settings.paths)), _holder_names(settings)
    engine.evaluate()
    judge, cards = await surveyed_judge(settings, engine), []
    places = programs.roots(settings.paths, settings.driver_root)
    for card, target in judge.targets():
        standing, model = judge.standing(card, target), engine.state.cards[card].identity.model or ""
        if standing.stage is not Stage.DIFFERS:
            cards.append(CardPlan(card, model, standing.stage, standing.detail))
            continue
        planned = judge.plan(card, target, programs.vfio_module(settings.paths, places, card))
        if not (waits := judge.holders(card, names)):
            order = order_for(settings, engine.node, card, planned.steps, only_read=True)
            slot = writer(settings.state_dir, "survey.lock")
            look = await give(slot, order, config.timings.nvml_deadline, lambda _: None)
            waits = look.in_use_by or look.failure
        cards.append(
            CardPlan(card, model, Stage.DIFFERS, "", tuple(map(str, planned.steps)), planned.then, waits or "")
        )
    return Preview(config.provision, cards)
