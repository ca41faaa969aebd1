"""How far each rule has come, from the nodes' answers."""

from collections import Counter
from collections.abc import Iterator, Sequence

from deviceplugin.api.results import RolloutRow, RuleRow
from deviceplugin.api.rollout import DRAIN
from deviceplugin.api.status import CardStatus, Progress, Stage, Status
from deviceplugin.fleet.poll import Answer
from deviceplugin.fleet.views import answered

STATES = ("done", "queued", "draining", "changing", "failed", "other")


def _state_of(progress: Progress) -> str:
    if progress.stage is Stage.AS_DECLARED:
        return "done"
    if progress.stage in (Stage.FAILED, Stage.REFUSED):
        return "failed"
    if progress.place or progress.stage is Stage.WORKING:
        return "draining" if progress.place == DRAIN else "changing"
    return "queued" if progress.stage is Stage.WAITING else "other"


def _with_rules(answers: Sequence[Answer]) -> Iterator[tuple[str, Status, CardStatus, Progress]]:
    for node, status in answered(answers):
        yield from ((node, status, card, card.provisioning) for card in status.cards if card.provisioning)


def rule_rows(answers: Sequence[Answer]) -> list[RuleRow]:
    by_rule: dict[str, list[Progress]] = {}
    for *_, progress in _with_rules(answers):
        by_rule.setdefault(progress.rule, []).append(progress)
    rows = []
    for rule, cards in by_rule.items():
        counts, stopped = Counter(map(_state_of, cards)), max(own.stopped for own in cards)
        rows.append(RuleRow(rule, cards[0].goal, {state: counts[state] for state in STATES}, stopped))
    return rows


def unfinished_rows(answers: Sequence[Answer]) -> Iterator[RolloutRow]:
    for node, status, card, progress in _with_rules(answers):
        if (state := _state_of(progress)) != "done":
            held = (device.holder for device in status.devices if device.holder and device.id in card.held)
            names = sorted({f"{own.namespace}/{own.vm or own.pod}" if own.pod else "a pod" for own in held})
            yield RolloutRow(node, card.address, progress.rule, state, progress.since, progress.detail, names)
