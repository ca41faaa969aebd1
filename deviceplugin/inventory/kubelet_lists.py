"""Hands the inventory to the endpoints, in the few terms that they know."""

from collections.abc import Mapping, Set

from deviceplugin.api.status import OVER_DRA
from deviceplugin.kubelet.contract import Listing
from deviceplugin.kubelet.endpoints import Endpoints
from deviceplugin.model import Inventory, Offer


class KubeletLists:
    """A resource whose offers are the same object as before costs nothing."""

    def __init__(self, endpoints: Endpoints) -> None:
        self._endpoints = endpoints
        self._offers: Mapping[str, Mapping[str, Offer]] = {}
        self._listings: dict[str, Listing] = {}
        self._other_names: dict[str, Set[str]] = {}

    def changed(self, inventory: Inventory) -> None:
        resources = {name: offers for name, offers in inventory.resources.items() if not name.startswith(OVER_DRA)}
        for name in self._offers.keys() - resources.keys():
            del self._listings[name], self._other_names[name]
        for name, offers in resources.items():
            if offers is not self._offers.get(name):
                self._listings[name] = {key: (offer.healthy, offer.device.numa) for key, offer in offers.items()}
                self._other_names[name] = {offer.device.default_name or name for offer in offers.values()}
        self._offers = resources
        self._endpoints.publish(self._listings, self._other_names)
