"""Finds the CR that rules the cluster's KubeVirt."""

from typing import Any

from deviceplugin.fleet.kubectl import Api, ClusterError
from deviceplugin.fleet.members import Listed
from deviceplugin.kubevirt.cr import Cr, read_crs

# HCO comes first, because it undoes any change to the KubeVirt CR.
_PLACES = (
    ("hco.kubevirt.io/v1", "hyperconvergeds", "HyperConverged"),
    ("hco.kubevirt.io/v1beta1", "hyperconvergeds", "HyperConverged"),
    ("kubevirt.io/v1", "kubevirts", "KubeVirt"),
)
_DEADLINE = 30.0
_NOT_SERVED = 404


async def live_cr(api: Api) -> tuple[Cr, str]:
    """With the resource that kubectl must be given, so that it uses the same version."""
    for version, plural, kind in _PLACES:
        try:
            found = (await api.get(f"/apis/{version}/{plural}", Listed[dict[str, Any]], _DEADLINE)).items
        except ClusterError as error:
            if error.code == _NOT_SERVED:
                continue
            raise
        if found:
            group, _, number = version.partition("/")
            return read_crs(found[0] | {"apiVersion": version, "kind": kind})[0], f"{plural}.{number}.{group}"
    raise ClusterError("the cluster has no KubeVirt or HyperConverged CR")
