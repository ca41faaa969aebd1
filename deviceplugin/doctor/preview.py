"""What provisioning would do to each card. It changes nothing."""

import asyncio

from deviceplugin.api.results import CardPlan, Preview
from deviceplugin.api.status import Stage
from deviceplugin.config.schema import Config
from deviceplugin.config.settings import Settings
from deviceplugin.doctor.survey import OneLook
from deviceplugin.host.writer import programs


def preview(settings: Settings, config: Config) -> Preview:
    return asyncio.run(_preview(settings, config))


async def _preview(settings: Settings, config: Config) -> Preview:
    look = await OneLook(settings, config).taken()
    await look.ask_kubelet()
    planner, plans, places = await look.planner(), [], programs.roots(settings.paths, settings.driver_root)
    for card, target in planner.targets().items():
        standing, model = planner.standing(card, target), look.state.cards[card].identity.model or ""
        if standing.stage is not Stage.DIFFERS:
            plans.append(CardPlan(card, model, standing.stage, standing.detail))
            continue
        planned = planner.plan(card, target, programs.vfio_module(settings.paths, places, card))
        if not (waits := look.cards.who_holds(card)):
            outcome = await look.ask_writer(card, planned.steps)
            waits = outcome.in_use_by or outcome.failure
        plans.append(
            CardPlan(card, model, Stage.DIFFERS, "", tuple(map(str, planned.steps)), planned.then, waits or "")
        )
    return Preview(config.provision, plans)
